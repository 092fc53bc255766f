"""How long each marker of a request asks its entry to live."""

from math import inf, sqrt
from typing import NamedTuple

from msgspec import structs

from keepwarm.api.lifetimes import for_an_hour, is_open, is_own
from keepwarm.api.limits import LONG, SHORT
from keepwarm.api.markers import Marker
from keepwarm.cost import heads
from keepwarm.cost.pauses import LEAD_SECONDS, SMALLEST_STAKE_TOKENS, Pauses
from keepwarm.cost.prices import price_ratios
from keepwarm.cost.refreshes import Stake, cost_of_idling, expected_gain
from keepwarm.rewrite.inputs import Inputs

_ENOUGH_RETURNS = 3
_SMALL_SHARE = 0.25  # of the prompt. A warm five-minute prefix up to this size is worth rewriting for an hour.
_ALREADY_PAID = 0.5  # the share of an hour's premium that a conversation with such an entry has behind it


class Readable(NamedTuple):
    """The warm entry that a request can read."""

    lifetime: int  # in seconds; 0 if there is none
    tokens: int
    prompt_tokens: int  # of the whole request
    has_messages: bool  # and not only a head


def building_on(inputs: Inputs, readable: Readable) -> Inputs:
    """An hour cannot be built on five minutes, so a request that reads such an entry keeps to them or rewrites it."""
    if readable.lifetime != SHORT or not _is_mostly_warm(readable) or not _may_learn(inputs):
        return inputs
    if not _is_its_own(inputs, readable) and _can_afford_a_rewrite(inputs, readable.tokens):
        return inputs
    inputs = structs.replace(inputs, tail_stays_short=True)
    return structs.replace(inputs, outlook=inputs.outlook.within(reach(inputs)))


def choose(inputs: Inputs, markers: list[Marker], readable: Readable) -> list[Marker]:
    """The same markers, which must be in prompt order, with their lifetimes. One-hour ones all come first."""
    request, ttl = inputs.request, inputs.options.ttl
    wanted = len(markers) if ttl == "1h" else _lasting(inputs, markers, readable) if _may_learn(inputs) else 0
    last_long = max((index for index, marker in enumerate(markers) if marker.is_long), default=-1)
    if not wanted and last_long < 0:
        return markers

    def is_ours_to_set(marker: Marker) -> bool:
        return is_own(request, marker) or (ttl == "auto" and is_open(marker))

    # The API also refuses two lifetimes on one block, so the whole block of a short marker stays short.
    short = next((_block(m) for m in markers if not (m.is_long or is_ours_to_set(m))), (inf,))
    chosen: list[Marker] = []
    for index, marker in enumerate(markers):
        must = index < last_long and is_own(request, marker)
        may = index < wanted and is_ours_to_set(marker) and _block(marker) < short
        follows_its_block = bool(chosen) and chosen[-1].is_long and _block(chosen[-1]) == _block(marker)
        chosen.append(for_an_hour(marker) if must or may or (follows_its_block and is_ours_to_set(marker)) else marker)
    return chosen


def usual(inputs: Inputs, prompt_tokens: int = 0) -> int:
    """The lifetime, in seconds, that a marker of keepwarm's own at the end of a cold prompt would get."""
    if inputs.options.ttl == "1h" or (_may_learn(inputs) and _tail_should_last(inputs, prompt_tokens or _size(inputs))):
        return LONG
    return SHORT


def usual_for_head(inputs: Inputs) -> int:
    """The same for a marker on the head, which may outlast the rest."""
    return LONG if _may_learn(inputs) and _head_should_last(inputs) else usual(inputs)


def reach(inputs: Inputs) -> int:
    """For how many seconds such an entry would stay warm, with the refreshes that it would get."""
    lifetime, size = usual(inputs), _size(inputs)
    seconds, own = lifetime, size - inputs.outlook.shared_tokens
    if allowance := _allowance(inputs, own):
        pauses, stake = inputs.outlook.pauses_at(inputs.depth), _stake(inputs, lifetime, size, own)
        while pauses.returns >= _ENOUGH_RETURNS and expected_gain(pauses, lifetime, stake, allowance, seconds) > 0:
            seconds, allowance = seconds + lifetime - LEAD_SECONDS, allowance - stake.refresh
    return seconds


def _may_learn(inputs: Inputs) -> bool:
    outlook = inputs.outlook
    if inputs.options.ttl != "auto" or max(outlook.pauses.returns, outlook.head_pauses.returns) < _ENOUGH_RETURNS:
        return False
    avoided = inputs.parent.turn.state.avoided if inputs.parent else inputs.missing
    is_honoured = inputs.request.model not in outlook.short_only
    return is_honoured and inputs.purpose == "messages" and inputs.may_use("markers", avoided)


def _lasting(inputs: Inputs, markers: list[Marker], readable: Readable) -> int:
    """How many of the markers, from the front, should ask for an hour."""
    in_head = heads.count_in_head(markers)
    may_last = len(markers) > in_head and not inputs.side_request
    paid = _ALREADY_PAID if readable.has_messages and _is_its_own(inputs, readable) else 0
    if may_last and _tail_should_last(inputs, readable.prompt_tokens, paid):
        return len(markers)
    return in_head if in_head and _head_should_last(inputs) else 0


def _is_mostly_warm(readable: Readable) -> bool:
    return readable.tokens > _SMALL_SHARE * readable.prompt_tokens


def _is_its_own(inputs: Inputs, readable: Readable) -> bool:
    return bool(inputs.parent and inputs.parent.warm) and _is_mostly_warm(readable)


def _can_afford_a_rewrite(inputs: Inputs, shared_tokens: int) -> bool:
    """A warm shared prefix is rewritten only once, but the traffic may end before that is repaid.

    Learning may cost one ordinary write. The rest of the price must come out of the application's leeway.
    """
    prices = inputs.profile.model.prices
    if prices is None:
        return True
    beyond_one_write = prices.cache_write_1h - prices.cache_read - prices.cache_write_5m
    return inputs.outlook.leeway_usd >= beyond_one_write * shared_tokens / 1e6


def _head_should_last(inputs: Inputs) -> bool:
    size = inputs.profile.tokens(heads.whole_size(inputs.request))
    return _pays(inputs, inputs.outlook.head_pauses, size, size)


def _tail_should_last(inputs: Inputs, size: int, paid: float = 0) -> bool:
    if inputs.tail_stays_short:
        return False
    outlook = inputs.outlook
    # A first request chooses for the whole of its conversation.
    pauses = outlook.pauses_at(inputs.depth) if inputs.depth > 1 else outlook.pauses
    return _pays(inputs, pauses, size, max(size - outlook.shared_tokens, 1), paid)


def _pays(inputs: Inputs, pauses: Pauses, size: int, own: int, paid: float = 0) -> bool:
    """Whether an hour saves more on pauses, with or without keep-alive, than it adds to the price of writing."""
    if pauses.returns < _ENOUGH_RETURNS:
        return False
    allowance = _allowance(inputs, own)
    short, long = (cost_of_idling(pauses, each, _stake(inputs, each, size, own), allowance) for each in (SHORT, LONG))
    premium = price_ratios(inputs.profile, LONG)[1] - price_ratios(inputs.profile, SHORT)[1]
    doubt = 1 + 0.5 / sqrt(pauses.returns)
    return short - long > premium * pauses.fresh * own * (1 - paid) * doubt


def _stake(inputs: Inputs, lifetime: int, size: int, own: int) -> Stake:
    """In uncached tokens."""
    read, write = price_ratios(inputs.profile, lifetime)
    return Stake(read * size, (write - read) * own * inputs.outlook.kept)


def _allowance(inputs: Inputs, own: int) -> float:
    """What keep-alive could spend on one spell of this prompt, in uncached tokens."""
    prices = inputs.profile.model.prices
    if not (inputs.refresh_cap_usd and prices and prices.input and own >= SMALLEST_STAKE_TOKENS):
        return 0
    return inputs.refresh_cap_usd / prices.input * 1e6 if inputs.request.can_be_refreshed else 0


def _size(inputs: Inputs) -> int:
    unseen = sum([len(tool.definition) for tool in inputs.request.tools.deferred])
    return inputs.profile.tokens(len(inputs.request.body) - unseen)


def _block(marker: Marker) -> tuple[float, ...]:
    return marker.section, marker.entry, marker.block
