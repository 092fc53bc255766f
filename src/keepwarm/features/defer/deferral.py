"""Tools on demand for a client that sends them all: which are deferred, and what the model is told of them."""

import re
from collections.abc import Collection, Iterator
from fnmatch import translate
from functools import lru_cache

from msgspec import structs

from keepwarm.api.request import Request
from keepwarm.api.tools import PLACEHOLDER, SEARCH_NAMES, ToolList
from keepwarm.cost.forecast import Rates
from keepwarm.features.defer import hidden_searches, listing
from keepwarm.features.defer.writing import can_be_deferred, text_block
from keepwarm.features.preface import Additions
from keepwarm.rewrite.deferral_state import Catalogue, Deferral, Hidden, Notice
from keepwarm.rewrite.inheritance import may_be_handed_on
from keepwarm.rewrite.inputs import Inputs
from keepwarm.rewrite.placement import forgets_its_thinking, open_user_turn
from keepwarm.rewrite.state import Parent

EVERY_TOOL = ("*",)
WORTH_DEFERRING_TOKENS = 8_000  # Under "auto", fewer cost less to read from the cache than to search.


@lru_cache(64)
def _matcher(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(translate, patterns)))


def matching(tools: ToolList, patterns: tuple[str, ...]) -> frozenset[str]:
    matches = _matcher(patterns).match
    return frozenset(tool.name for tool in tools.loaded if matches(tool.name) and can_be_deferred(tool))


def is_possible(inputs: Inputs) -> bool:
    """The results of a batch do not pass through keepwarm, so no search could be taken out of them."""
    tools = inputs.request.tools
    searches_itself = any(tool.kind.startswith("tool_search") for tool in tools.built_in)
    if not tools.loaded or searches_itself or any(name in tools.by_name for name in SEARCH_NAMES):
        return False
    return inputs.profile.can.tool_search and inputs.purpose != "batch" and "defer" not in inputs.rejected


def holds_tools_back(request: Request) -> bool:
    """Whether the client has deferred tools of its own that it has not offered, which a search would find."""
    offered = {event.name: event.kind != "remove" for _, event in request.events}
    return any(not offered.get(tool.name) for tool in request.tools.deferred)


def is_worth_beginning(inputs: Inputs, names: Collection[str], least_tokens: int) -> bool:
    """Beginning in the middle of a conversation costs a miss, which the tools that are spared must pay for."""
    request, parent = inputs.request, inputs.parent
    tokens = inputs.profile.tokens(sum(len(request.tools.by_name[name].definition) for name in names))
    if not names or tokens < least_tokens:
        return False
    if not (parent and parent.warm and parent.usage) or parent.turn.state.deferral:
        return True
    had = {tool.name for tool in parent.turn.offered}
    new = inputs.profile.tokens(sum(len(request.tools.by_name[name].definition) for name in names if name not in had))
    if new and not inputs.may_use("tools", parent.turn.state.avoided):
        return True  # It misses either way.
    rates, lifetime = Rates.of(inputs.profile.model), parent.turn.trace.lifetime
    spared = new * rates.write(lifetime) + (tokens - new) * rates.read
    rewritten = parent.usage.cached - (tokens - new)
    return spared > rewritten * rates.miss(lifetime)


def gains_a_catalogue(inputs: Inputs, parent: Parent, patterns: tuple[str, ...], least_tokens: int) -> bool:
    """Whether tools that are worth deferring have just come to a conversation that has had none."""
    tools, before, trace = inputs.request.tools, parent.turn.state.deferral, parent.turn.trace
    has_had_some = before and (before.catalogue.listed or before.notices)
    if has_had_some or trace.as_sent().tools_form == tools.form:
        return False
    new = matching(tools, patterns).difference(tool.name for tool in parent.turn.declared)
    return bool(new) and inputs.profile.tokens(sum(len(tools.by_name[name].definition) for name in new)) >= least_tokens


def begin(patterns: tuple[str, ...], search_tool: bytes, names: frozenset[str], loaded: Collection[str]) -> Deferral:
    """`names` are those that match. Those in `loaded` are not deferred."""
    listed = tuple(sorted(names.difference(loaded)))
    catalogue = Catalogue(patterns, search_tool, listing.listing(listed), listed)
    return Deferral(catalogue, tuple(sorted(names.intersection(loaded))))


def inherited(inputs: Inputs) -> Deferral | None:
    """From a parent that is not proven, only if it names no tool that this request lacks."""
    parent = inputs.parent
    deferral = parent.turn.state.deferral if parent and parent.kinship == "conversation" else None
    if parent is None or deferral is None or may_be_handed_on(inputs):
        return None
    if parent.trusted:
        return deferral
    named = {*deferral.catalogue.listed, *(name for notice in deferral.notices for name in notice.arrived)}
    return deferral if named <= inputs.request.tools.by_name.keys() else None


def advance(inputs: Inputs, before: Deferral, names: frozenset[str], newest: tuple[Hidden, ...]) -> Deferral:
    """The state for this request. `names` are those that match, and `newest` is what the parent's reply hid."""
    request, parent = inputs.request, inputs.parent
    searches = hidden_searches.searches_in(request, parent, before.searches, newest) if parent else ()
    findable = {*request.tools.by_name, PLACEHOLDER.name}
    if not hidden_searches.found_by(searches) <= findable:
        searches = hidden_searches.finding_only(searches, findable)
    needed = _needed(request, hidden_searches.found_by(searches, request.compacted_at)) & names
    loaded = tuple(sorted(needed.union(before.loaded)))
    notices = tuple(_standing(request, parent, before.notices)) if parent else ()
    if not hidden_searches.has_open_call(searches):
        notices += tuple(_news(inputs, before.catalogue, notices, names.difference(loaded)))
    after = Deferral(before.catalogue, loaded, searches, notices)
    return before if after == before else after


def _needed(request: Request, found: set[str]) -> set[str]:
    """Tools that must be loaded: forced, called without having been found, or changed by the client's own blocks."""
    since = max(request.compacted_at, 0)
    called = {name for message in request.messages[since:] for _, name in message.calls}
    changed = {event.name for _, event in request.events if not event.compacted}
    return (called - found) | changed | {request.forced_tool or ""}


def _standing(request: Request, parent: Parent, notices: tuple[Notice, ...]) -> Iterator[Notice]:
    """Those whose message is where it was, or was kept behind a summary. The news in the others is told again."""
    moved_by = parent.echo - parent.turn.trace.end
    for notice in notices:
        at = notice.at + moved_by
        if request.prefix(notice.at + 1) == notice.prefix:
            yield notice
        elif 0 <= request.compacted_at < at < len(request.messages) and request.messages[at].digest == notice.anchor:
            yield structs.replace(notice, at=at, prefix=request.prefix(at + 1))


def _news(
    inputs: Inputs, catalogue: Catalogue, notices: tuple[Notice, ...], deferred: frozenset[str]
) -> Iterator[Notice]:
    request, known = inputs.request, set(catalogue.listed)
    for notice in notices:
        if notice.at > request.compacted_at:
            known = known.difference(notice.left).union(notice.arrived)
    arrived, left = tuple(sorted(deferred - known)), tuple(sorted(known - request.tools.by_name.keys()))
    at = open_user_turn(request, inputs.parent) if arrived or left else None
    if at is None or (notices and notices[-1].at == at):
        return
    message = request.messages[at]
    is_in_result = (
        forgets_its_thinking(request, inputs.profile.model, at) and not message.events
    )  # A tool result is not user text.
    yield Notice(at, request.prefix(at + 1), message.digest, listing.notice(arrived, left), is_in_result, arrived, left)


def additions(request: Request, deferral: Deferral) -> dict[int, Additions]:
    """What goes into each message of the client's."""
    added = hidden_searches.put_back(request, deferral.searches)
    for notice in deferral.notices:
        block, end = text_block(notice.text), len(request.messages[notice.at].blocks)
        added[notice.at] = Additions(in_last_result=block) if notice.is_in_result else Additions([(end, block)])
    return added
