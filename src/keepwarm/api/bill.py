"""From a reply to its bill: the passes over the prompt that it took, and what they cost."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import Struct, structs

from keepwarm.api.messages import SERVER_CALLS
from keepwarm.api.profiles import Profiles
from keepwarm.api.reply import ReplyTap
from keepwarm.api.usage import STANDARD, Terms, Usage, prices_for, read_usage, terms_of, total_usd

_BILLED_REFUSALS = ("bio", "frontier_llm", "reasoning_extraction")  # other refusals before any output are free
_OVER_THE_PROMPT = ("message", "fallback_message")  # a compaction or an advisor reads a prompt of its own


class Pass(Struct, frozen=True, array_like=True, gc=False):
    """One reading of the prompt, or the sum of several that the API did not list. The ledger stores these."""

    model: str
    usage: Usage
    kind: str = "message"  # its type in `usage.iterations`, or "sum"
    count: int = 1  # of the passes in a sum, at most
    terms: Terms = STANDARD

    @property
    def average(self) -> Usage:
        """Prompts only grow within a reply, so the last pass of a sum was at least this large."""
        if self.count == 1:
            return self.usage
        return Usage(*(tokens // self.count for tokens in structs.astuple(self.usage)))


read_passes = msgspec.json.Decoder(list[Pass]).decode


def last_over_the_prompt(passes: Sequence[Pass]) -> Usage | None:
    """The prompt's real size and cache. None if that is hidden in a sum."""
    for each in reversed(passes):
        if each.kind == "sum":
            return None
        if each.kind in _OVER_THE_PROMPT:
            return each.usage
    return None


class Course(Struct, gc=False):
    """What a reply shows of its bill outside its final `usage`."""

    opening: dict[str, Any] | None = None  # a stream's first `usage`, which is that of the first pass
    resumptions: int = 0  # how often the model went on after a server tool's result
    shows_calls: bool = False  # of server tools, so that `resumptions` is to be believed even if it is 0
    handovers: tuple[str | None, ...] = ()  # the category of each refusal that another model took over
    refused: bool = False
    category: str | None = None  # of that last refusal


class BillTap(ReplyTap):
    """Also notes the reply's `course`."""

    def __init__(self) -> None:
        super().__init__()
        self.course = Course()
        self._after_result = False

    def _message(self, message: dict[str, Any]) -> None:
        if "content" in message and not (message["content"] or message.get("stop_reason")):
            self.course.opening = message.get("usage")
        if message.get("stop_reason") == "refusal":
            self.course.refused, self.course.category = True, (message.get("stop_details") or {}).get("category")
        super()._message(message)

    def _block(self, block: dict[str, Any]) -> None:
        super()._block(block)
        kind = block["type"]
        self.course.shows_calls |= kind in SERVER_CALLS
        is_result = self.course.shows_calls and kind.endswith("_tool_result")
        self.course.resumptions += self._after_result and not is_result
        self._after_result = is_result
        if kind == "fallback":
            self.course.handovers += ((block.get("trigger") or {}).get("category"),)


class Bill(Struct, gc=False):
    total: Usage
    cost_usd: float | None  # None if a model is unpriced
    first: Usage  # the pass that could read what the request before left
    last: Usage  # the pass whose cache entry the next request can read
    terms: Terms
    passes: Sequence[Pass]


def _passes(usage: Mapping[str, Any], model: str, course: Course | None) -> list[Pass]:
    """The top-level figures sum the passes of server tools, and omit compaction, advisor and refused passes."""
    if listed := usage.get("iterations"):
        return [
            Pass(str(step.get("model") or model), read_usage(step), str(step.get("type") or "message"))
            for step in listed
        ]
    total, web = read_usage(usage), usage.get("server_tool_use") or {}
    calls = sum(web.get(name) or 0 for name in ("web_search_requests", "web_fetch_requests"))
    resumptions = course.resumptions if course and course.shows_calls else calls
    if not resumptions:
        return [Pass(model, total)]
    if course and course.opening:
        first = read_usage(course.opening)
        rest = Usage(*(a - b for a, b in zip(structs.astuple(total), structs.astuple(first), strict=True)))
        if first.prompt and rest.prompt and min(structs.astuple(rest)) >= 0:
            return [Pass(model, first), Pass(model, rest, "sum", resumptions)]
    return [Pass(model, total, "sum", resumptions + 1)]


def price_reply(
    usage: Mapping[str, Any],
    model: str,
    profiles: Profiles,
    platform: str = "anthropic",
    url: str = "",
    course: Course | None = None,
) -> Bill:
    """The bill for a reply's `usage`. `model` and `url` are as the request named them, since either may be regional."""
    profile = profiles.get(model, platform)
    passes = _passes(usage, model, course)
    if (terms := terms_of(profile, usage, url)) != STANDARD:
        slow = structs.replace(terms, fast=False)
        passes = [structs.replace(each, terms=slow if each.kind == "advisor_message" else terms) for each in passes]
    bill = price_passes(passes, profiles, _unbilled(passes, course) if course else ())
    searches = (usage.get("server_tool_use") or {}).get("web_search_requests")
    if searches and bill.cost_usd is not None:
        bill.cost_usd += searches * profile.model.web_search_usd
    return bill


def price_passes(passes: Sequence[Pass], profiles: Profiles, unbilled: Sequence[int] = ()) -> Bill:
    """The tokens' part of a bill."""
    costs: list[float | None] = []
    total, last = passes[0].usage, passes[-1]
    for index, each in enumerate(passes):
        total = total + each.usage if index else total
        last = each if each.kind == "sum" or each.kind in _OVER_THE_PROMPT else last
        if index not in unbilled:
            prices = prices_for(profiles.get(each.model).model, each.average.prompt, each.terms)
            costs.append(None if prices is None else each.usage.usd(prices))
    return Bill(total, total_usd(costs), passes[0].average, last.average, passes[0].terms, passes)


def _unbilled(passes: Sequence[Pass], course: Course) -> list[int]:
    """Indexes of the passes that a model refused, free of charge, before it had said anything."""
    if not (course.handovers or course.refused):
        return []
    own = [index for index, each in enumerate(passes) if each.kind in _OVER_THE_PROMPT]
    attempts: dict[str, list[int]] = {}
    for index in own:
        attempts.setdefault(passes[index].model, []).append(index)
    categories = [*course.handovers, *[course.category] * course.refused]
    return [
        indexes[0]
        for indexes, category in zip(attempts.values(), categories, strict=False)
        if category not in _BILLED_REFUSALS and not any(passes[index].usage.output for index in indexes)
    ]
