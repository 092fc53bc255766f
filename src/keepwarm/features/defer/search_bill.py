"""What keepwarm's tool searches added to the bill of a reply. Without keepwarm, it would have had no such passes."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import structs

from keepwarm.api.bill import Pass, read_passes
from keepwarm.api.profiles import Profile
from keepwarm.api.tokens import scale_for, text_tokens
from keepwarm.api.tools import ToolList
from keepwarm.api.usage import Usage, cost_usd
from keepwarm.rewrite.deferral_state import Hidden
from keepwarm.rewrite.inputs import Inputs
from keepwarm.store import searches
from keepwarm.store.ledger import Row


class Searched(NamedTuple):
    first: Usage  # the pass over the request itself
    extra_usd: float


def of_row(row: Row, inputs: Inputs, first: Usage) -> Searched:
    if not row.hidden:
        return Searched(first, 0)
    passes = read_passes(row.passes) if row.passes else [Pass(row.model, first)]
    return split(passes, searches.unpack(row.hidden), inputs.request.tools, inputs.profile)


def split(passes: Sequence[Pass], hidden: Sequence[Hidden], tools: ToolList, profile: Profile) -> Searched:
    """Passes that follow the client's own server tools are taken to be as large as those that follow a search."""
    scale, total = scale_for(profile), sum((each.usage for each in passes), Usage())
    calls = [scale * text_tokens(block.source) for block in hidden if block.found is None]
    results = [block.found for block in hidden if block.found is not None]
    found = [scale * sum(tools.by_name[name].tokens for name in names if name in tools.by_name) for names in results]
    later_passes = sum(each.count for each in passes) - 1
    first = passes[0].usage if passes[0].count == 1 else _first_of(total, later_passes, found)
    prompts = [cost_usd(structs.replace(usage, output=0), profile.model, passes[0].terms) for usage in (total, first)]
    ours = min(1, len(calls) / later_passes) if later_passes else 0
    queries = cost_usd(Usage(output=min(round(sum(calls)), total.output)), profile.model, passes[0].terms)
    return Searched(first, ((prompts[0] or 0) - (prompts[1] or 0)) * ours + (queries or 0))


def _first_of(total: Usage, later_passes: int, found: list[float]) -> Usage:
    """A whole reply gives only the sum. Each later pass holds the one before it, and the tools that were found."""
    grown = [sum(found[: len(found) * count // later_passes]) for count in range(1, later_passes + 1)]
    prompt = max(1, round((total.prompt - sum(grown)) / (later_passes + 1)))
    if not total.cached:
        return Usage(input=prompt)
    uncached = min(prompt, total.input // (later_passes + 1))
    # Whatever the passes wrote beyond the found tools, the first wrote.
    written = min(prompt - uncached, max(0, round(total.written - grown[-1])))
    for_an_hour = min(written, total.write_1h)
    return Usage(uncached, prompt - uncached - written, written - for_an_hour, for_an_hour)
