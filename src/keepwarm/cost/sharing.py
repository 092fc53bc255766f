"""What a new head has in common with other conversations' heads, found by sightings in the cache map."""

from collections.abc import Iterable
from typing import NamedTuple

from keepwarm.api.codec import fingerprint
from keepwarm.api.limits import LONG
from keepwarm.api.tokens import scale_for, text_tokens
from keepwarm.cost.cache_map import Entry, FirstSighting, key_in
from keepwarm.cost.lost_cuts import LEAST_GAIN_TOKENS, MOST_CUTS, safe_cuts
from keepwarm.rewrite.carry_text import text_in_force
from keepwarm.rewrite.inputs import Inputs
from keepwarm.rewrite.state import State
from keepwarm.rewrite.text_diff import shared_length

THIS_REQUEST = -1  # as a sighting's note: the store puts the request's id there
_FIRST_OPENING, _OPENINGS_GROW_BY = 256, 2  # characters
_OWN_LAST_LINES = (1, 4, 16)
_LEAST_GAIN_SHARE = 0.05
_LEAST_KEPT_SHARE = 0.5  # of a prompt whose ending changes
_LIKELY_TO_GO_ON = 0.3  # enough to repay a write
_CUT_BITS = 21  # A sighting holds all of a prompt's cuts in one number of 63 bits.


class Cuts(NamedTuple):
    offsets: tuple[int, ...] = ()  # in the system prompt's text, each just after a line break
    sightings: dict[int, Entry] = {}  # noqa: RUF012


def find_cuts(inputs: Inputs, *, anew: bool) -> Cuts:
    """Where the system prompt stops agreeing with the one most like it. Only a length is taken from that one.

    Without `anew`, it makes only cuts that the other has too, unless the other has made the same change.
    """
    request, now = inputs.request, inputs.now
    text, tools = request.system.text, request.tools.content
    if len(text) <= _FIRST_OPENING:
        return Cuts()
    whole = key_in("cuts", tools, request.system.form)
    if (same := inputs.cache.find([whole]).get(whole)) and same.expires > now:
        # Its entries are warm in the blocks that it was cut into.
        offsets = _unpacked(same.note)
        return Cuts(offsets, {whole: Entry(now + LONG, now, same.note)} if now - same.since > 60 else {})
    openings = [key_in("opening", tools, fingerprint(text[:length].encode())) for length in _opening_lengths(text)]
    found = inputs.cache.find(openings)
    alike = [*dict.fromkeys(found[key].note for key in reversed(openings) if key in found and found[key].expires > now)]
    other = inputs.cache.state_of(alike[0]) if alike else None
    theirs = text_in_force(other, other.insertions, -1) if other else ""
    if inputs.parent and not anew:
        # The other has made the same change if it has more of the new text than this conversation had.
        before = inputs.parent.turn.state
        anew = shared_length(text, theirs) > shared_length(text, text_in_force(before, before.insertions, -1))
    offsets = _cuts_beside(inputs, other, theirs, anew=anew) if other else ()
    if inputs.state_was_lost:  # The store that is lost may have cut it beside any of them.
        offsets = _with_cuts_beside(inputs, offsets, filter(None, map(inputs.cache.state_of, alike[1:])))
    if not offsets and inputs.parent is None and theirs != text:
        offsets = _cut_before_the_ending(inputs)
    if _would_be_lost(inputs, offsets):
        offsets = ()
    offsets = tuple(offset for offset in offsets if offset < 1 << _CUT_BITS)
    note = sum(offset << _CUT_BITS * index for index, offset in enumerate(offsets))
    sightings = {key: (Entry if key in found else FirstSighting)(now + LONG, now, THIS_REQUEST) for key in openings}
    return Cuts(offsets, sightings | {whole: Entry(now + LONG, now, note)})


def _opening_lengths(text: str) -> list[int]:
    """Shortest first. They double, and come closer again near the end, where a user's own lines usually are."""
    doubling = [_FIRST_OPENING * _OPENINGS_GROW_BY**n for n in range((len(text) // _FIRST_OPENING).bit_length())]
    fronts = [len(text.rstrip().rsplit("\n", lines)[0]) for lines in _OWN_LAST_LINES]
    return sorted({*doubling, *(length for length in fronts if length > doubling[-1])})


def _unpacked(note: int) -> tuple[int, ...]:
    return tuple(filter(None, [(note >> _CUT_BITS * index) % (1 << _CUT_BITS) for index in range(MOST_CUTS)]))


def _would_be_lost(inputs: Inputs, offsets: tuple[int, ...]) -> bool:
    """Whether thinking would be signed over cuts that the next instance of a serverless host could not guess."""
    request = inputs.request
    is_signed_over = inputs.profile.model.binds_thinking and request.thinks
    return inputs.options.store_is_fleeting and is_signed_over and offsets not in safe_cuts(request.system.text)


def note_ending(inputs: Inputs, old: str) -> dict[int, Entry]:
    """For a conversation that lost its cache as its prompt changed from `old`: how many last lines were rewritten."""
    shared = shared_length(old, inputs.request.system.text)
    if shared < _LEAST_KEPT_SHARE * len(old):
        return {}
    return {_ending_key(inputs): Entry(inputs.now + LONG, inputs.now, old[shared:].rstrip().count("\n") + 1)}


def _ending_key(inputs: Inputs) -> int:
    return key_in("ending", inputs.request.tools.content)


def _cut_before_the_ending(inputs: Inputs) -> tuple[int, ...]:
    """A prompt that is one user's own shares nothing. But its last lines are likely to change, if others' did."""
    is_signed_over = inputs.profile.model.binds_thinking  # A lost store could not make this cut again.
    if is_signed_over or inputs.outlook.first.cautious_chance < _LIKELY_TO_GO_ON:
        return ()
    ending = inputs.cache.find([key := _ending_key(inputs)]).get(key)
    if ending is None or ending.expires <= inputs.now:
        return ()
    text = inputs.request.system.text
    front, *last_lines = text.rstrip().rsplit("\n", ending.note)
    is_worth_it = len(last_lines) == ending.note and len(front) >= _LEAST_KEPT_SHARE * len(text)
    return (len(front) + 1,) if is_worth_it else ()


def _cuts_beside(inputs: Inputs, other: State, theirs: str, *, anew: bool) -> tuple[int, ...]:
    """The other's cuts as far as the two agree, since those prefixes are warm, and a later one if that gains enough.

    `theirs` is its text in force, which may be newer than the head that it cut.
    """
    text = inputs.request.system.text
    if text == other.system.text:  # They began together, and a cut of its own would keep it from reading the other's.
        return other.cuts
    shared, shared_head = (_shared_lines(text, each) for each in (theirs, other.system.text))
    kept = tuple(offset for offset in other.cuts if offset <= shared_head)
    start = kept[-1] if kept else 0
    gain = scale_for(inputs.profile) * text_tokens(text[start:shared].encode())
    is_worth_a_write = gain >= LEAST_GAIN_TOKENS and shared - start >= _LEAST_GAIN_SHARE * start
    return (*kept[: MOST_CUTS - 1], shared) if anew and is_worth_a_write and text != theirs else kept


def _with_cuts_beside(inputs: Inputs, offsets: tuple[int, ...], others: Iterable[State]) -> tuple[int, ...]:
    more = [offset for other in others for offset in _cuts_beside(inputs, other, other.system.text, anew=True)]
    return tuple(sorted({*offsets, *more})[:MOST_CUTS])


def _shared_lines(text: str, other: str) -> int:
    """The length of the whole lines that both begin with. The last line of `text` never counts."""
    return text.rfind("\n", 0, min(shared_length(text, other), len(text.rstrip()))) + 1
