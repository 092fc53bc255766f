"""When carrying costs more than it saves, or nears a limit of the API."""

from keepwarm.api.limits import MAX_ADDED_TOOL_BYTES, MAX_ADDED_TOOLS
from keepwarm.api.markers import message_markers
from keepwarm.api.profiles import Profile
from keepwarm.api.request import Request
from keepwarm.api.tools import PLACEHOLDER
from keepwarm.planner.inputs import Inputs, Rebase
from keepwarm.planner.state import Insertion, Parent, State

NEGLIGIBLE_TOKENS = 1000  # less dead weight than this is never worth a miss
_WINDOW_SHARE = 0.25
_NEAR = 0.9
_LIKELY_REQUESTS = 10


def price_ratios(profile: Profile, lifetime: int) -> tuple[float, float]:
    """A read and a write, each against an uncached token."""
    prices = profile.model.prices
    if prices is None or not prices.input:
        return 0.1, 2 if lifetime > 300 else 1.25
    write = prices.cache_write_1h if lifetime > 300 else prices.cache_write_5m
    return prices.cache_read / prices.input, write / prices.input


def overhead_tokens(inputs: Inputs, state: State) -> int:
    """How much longer the wire's prompt is than the client's."""
    if not state.insertions:
        return 0
    declared = inputs.request.tools
    pinned = [tool for tool in state.tools if tool.name != PLACEHOLDER.name]
    names = {tool.name for tool in pinned}
    wire = sum([len(tool.definition) for tool in pinned]) + sum([len(i.source) for i in state.insertions])
    direct = sum([len(tool.definition) for tool in declared.entries if not tool.deferred or tool.name in names])
    return max(0, inputs.profile.tokens(wire + state.system.size - direct - inputs.request.system.size))


def check_limits(inputs: Inputs, parent: Parent, state: State, overhead: int) -> None:
    window = inputs.profile.model.context_window
    prompt = parent.usage.prompt + parent.usage.output if parent.usage else 0
    if overhead > _WINDOW_SHARE * window or (prompt > _NEAR * window and overhead > (window - prompt) / 2):
        raise Rebase("what is carried takes too much of the context window")
    if sum(len(insertion.source) for insertion in state.insertions) > MAX_ADDED_TOOLS * 30:
        defined = {e.name: e.tool for i in state.insertions for e in i.message.events if e.tool}
        size = sum(len(tool.definition) for tool in defined.values())
        if len(defined) > _NEAR * MAX_ADDED_TOOLS or size > _NEAR * MAX_ADDED_TOOL_BYTES:
            raise Rebase("the tools added mid-conversation near the API's limit")


def check_restatement(inputs: Inputs, parent: Parent, size: int) -> None:
    """A restatement is written once and then read on every request. A rebase rewrites all that follows the change."""
    said = inputs.profile.tokens(size)
    if said < NEGLIGIBLE_TOKENS:
        return
    read, write = price_ratios(inputs.profile, parent.turn.trace.lifetime)
    cached = parent.usage.cached if parent.usage else inputs.profile.tokens(len(inputs.request.body))
    if said * (write + _LIKELY_REQUESTS * read) >= cached * parent.warm * (write - read):
        raise Rebase("restating the system text would cost more than a rebase")


def add_carrying_cost(
    inputs: Inputs, parent: Parent, insertions: tuple[Insertion, ...], overhead: int, *, bound: bool
) -> float:
    """Carry until the dead weight has cost as much as one rebase would: at worst twice the best in hindsight."""
    trace, request = parent.turn.trace, inputs.request
    read, write = price_ratios(inputs.profile, trace.lifetime)
    # Behind a client that marks only its head, insertions are paid in full on every request.
    uncached = inputs.profile.tokens(sum(len(i.source) for i in insertions)) if _marks_only_head(request) else 0
    carrying_cost = trace.carrying_cost + overhead * (read if parent.warm else write) + uncached * (1 - read)
    if bound or max(overhead, uncached) < NEGLIGIBLE_TOKENS:
        return carrying_cost
    cached = parent.usage.cached if parent.usage else inputs.profile.tokens(len(request.body)) + overhead
    if not parent.warm:
        raise Rebase("the cache is cold, so dropping what was carried is free")
    if carrying_cost > max(cached - overhead, inputs.profile.tokens(request.system.size)) * (write - read):
        raise Rebase("what is carried has cost more than one rebase")
    return carrying_cost


def _marks_only_head(request: Request) -> bool:
    in_messages = message_markers(request)
    return bool(request.tools.markers or request.system_markers) and not in_messages
