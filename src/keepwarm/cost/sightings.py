"""Which cold prefixes of a request other requests have had lately, and so are worth a write."""

from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

from keepwarm.api.layout import NOWHERE, At, Layout
from keepwarm.api.limits import LONG
from keepwarm.api.markers import MESSAGES, places_backwards
from keepwarm.api.request import Request
from keepwarm.cost import lifetimes
from keepwarm.cost.cache_map import Entry, FirstSighting, View, key_in
from keepwarm.rewrite.inputs import Inputs

NEAR_THE_MINIMUM = 0.85  # A marker on too short a prefix does no harm, and sizes are estimates.
_SIGHTED_BLOCKS = 5  # at the end of a first request, and as many again spread over the rest
_RECURS_SURELY = 12  # After so many uncached requests, a wasted write adds only 2% to their bill.


class Shared(NamedTuple):
    at: At = NOWHERE  # the longest such prefix
    sightings: dict[int, Entry] = {}  # of this request's prefixes  # noqa: RUF012


def find_shared(inputs: Inputs, layout: Layout, view: View, marked: set[At], cuts: list[At], *, agreed: bool) -> Shared:
    """`marked` are the client's places. The `cuts` count as seen if another conversation `agreed` up to them."""
    parent, warm = inputs.parent, view.deepest().at
    if parent and warm[0] == MESSAGES:
        return Shared()
    examples = [] if parent else _ends_of_examples(inputs.request, warm, marked)
    places = {*examples, layout.end_of_head, layout.end_of_tools, *cuts}
    keys = {
        at: key_in("seen", layout.key(at)) for at in places if at > warm and layout.is_cacheable(at, NEAR_THE_MINIMUM)
    }
    found, recently = inputs.cache.find(keys.values()), inputs.now - lifetimes.usual_for_head(inputs)
    # A sighting's note counts the requests in its unbroken run.
    counts = {at: entry.note if (entry := found.get(key)) and entry.since > recently else 0 for at, key in keys.items()}
    sightings = {
        keys[at]: (Entry if count else FirstSighting)(inputs.now + LONG, inputs.now, count + 1)
        for at, count in counts.items()
    }

    def needed(at: At) -> int:
        """The parent's own sighting is no sign of others, and after a write that nobody read it takes one more."""
        own = parent is not None and parent.turn.trace.started > recently
        is_a_doubtful_bet = inputs.outlook.has_lost_its_bets and at not in marked
        return (_RECURS_SURELY if is_a_doubtful_bet else 1) + own + view.went_unread(at)

    seen = [at for at, count in counts.items() if count >= needed(at) or (agreed and at in cuts)]
    return Shared(max(seen, default=NOWHERE), sightings)


def _ends_of_examples(request: Request, warm: At, marked: Iterable[At]) -> list[At]:
    """One-shot calls may also share a document or examples, or be alike in everything."""
    cold = [*takewhile(lambda place: (MESSAGES, *place) > warm, places_backwards(request, request.end))]
    # Each request that reads further has fewer cold blocks to choose from, so this closes in on what they share.
    places = [*cold[:_SIGHTED_BLOCKS], *cold[:: max(1, len(cold) // _SIGHTED_BLOCKS)], *cold[-2:]]
    places += [(index, len(request.messages[index].blocks) - 1) for index in range(request.end)[-3:]]
    places += [(index, block) for section, index, block in marked if section == MESSAGES]
    markable = {place for place in cold if request.messages[place[0]].blocks[place[1]].markable}
    return [(MESSAGES, *place) for place in places if place in markable]
