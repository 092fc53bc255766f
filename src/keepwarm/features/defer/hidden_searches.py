"""Which of a conversation's hidden searches go back into its history, and where."""

from collections.abc import Collection, Iterator

from msgspec import structs

from keepwarm.api.request import Request
from keepwarm.features.defer.search_blocks import asking_for, keeping, place_after, positions
from keepwarm.features.defer.writing import turn_blocks
from keepwarm.features.preface import Additions
from keepwarm.rewrite.deferral_state import Hidden, Place, Searches
from keepwarm.rewrite.state import Parent


def turn_around(request: Request, index: int) -> range:
    """The assistant messages next to this one, which the API reads as one turn. Empty if it is not one of them."""
    messages, start, end = request.messages, index, index
    while 0 <= end < len(messages) and messages[end].role == "assistant":
        end += 1
    while end > index and start and messages[start - 1].role == "assistant":
        start -= 1
    return range(start, end)


def place_of_the_reply(request: Request) -> Place:
    """A reply goes on from a prefill or a paused turn."""
    said = turn_blocks(request, range(request.end, len(request.messages)))
    return place_after(block for blocks in said for block in blocks)


def _marks(request: Request, turn: range) -> list[int]:
    messages = [request.messages[index] for index in turn]
    calls = [clue for message in messages for clue in message.clues if clue not in message.thinking]
    return calls + [message.reply for message in messages]


def searches_in(
    request: Request, parent: Parent, earlier: tuple[Searches, ...], newest: tuple[Hidden, ...]
) -> tuple[Searches, ...]:
    """`newest` are from the parent's own reply."""
    kept = [*_still_there(request, parent, earlier)]
    if newest and (turn := turn_around(request, parent.echo)):
        before = kept.pop().blocks if kept and kept[-1].at == turn.start else ()
        tail = parent.turn.trace.tail
        prefix = request.prefix(turn.start)
        is_as_it_was = not tail or tail[0].prefix == request.prefix(tail[0].message + 1)
        if not is_as_it_was and request.compacted_at < 0:
            newest = _without_words(newest)
        kept.append(Searches(turn.start, prefix, _marks(request, turn)[0], before + newest))
    return _paired(request, kept)


def _still_there(request: Request, parent: Parent, earlier: tuple[Searches, ...]) -> Iterator[Searches]:
    moved_by = parent.echo - parent.turn.trace.end
    # Turns that are kept behind a summary keep their thinking, which was signed over the very words.
    was_compacted = request.compacted_at >= 0 and moved_by != 0
    last = -1
    for searches in earlier:
        at = _find(request, searches, moved_by)
        if at is None or at <= last:
            continue
        last, prefix = at, request.prefix(at)
        if (at, prefix) == (searches.at, searches.prefix):
            yield searches
        else:
            blocks = searches.blocks if was_compacted else _without_words(searches.blocks)
            yield Searches(at, prefix, searches.mark, blocks)


def _find(request: Request, searches: Searches, moved_by: int) -> int | None:
    for at in (searches.at, searches.at + moved_by):
        turn = turn_around(request, at)
        if searches.mark in _marks(request, turn):
            return turn.start
    anywhere = (index for index, message in enumerate(request.messages) if searches.mark in message.clues)
    return next((turn_around(request, index).start for index in anywhere), None)


def _without_words(blocks: tuple[Hidden, ...]) -> tuple[Hidden, ...]:
    """The client edited what came before. That may be a redaction, and a query may repeat what was taken out."""
    found = {block.call: block.found for block in blocks if block.found}
    return tuple(block if block.found is not None else asking_for(block, found.get(block.call, ())) for block in blocks)


def _paired(request: Request, kept: list[Searches]) -> tuple[Searches, ...]:
    """The API refuses a result without its call, and a call without its result unless it can still be answered."""
    blocks = [block for searches in kept for block in searches.blocks]
    calls = {block.call for block in blocks if block.found is None}
    answered = {block.call for block in blocks if block.found is not None}
    if calls == answered:
        return tuple(kept)
    paired = []
    for searches in kept:
        wanted = calls if _is_still_open(request, turn_around(request, searches.at)) else calls & answered
        if whole := tuple(block for block in searches.blocks if block.call in wanted):
            paired.append(structs.replace(searches, blocks=whole))
    return tuple(paired)


def _is_still_open(request: Request, turn: range) -> bool:
    """The server answers a search that was called beside the client's tools once it has their results."""
    later = request.messages[turn.stop :]
    return all(message.role == "system" or (message.results and not message.new_input) for message in later)


def has_open_call(kept: tuple[Searches, ...]) -> bool:
    return sum(1 if block.found is None else -1 for searches in kept for block in searches.blocks) > 0


def finding_only(kept: tuple[Searches, ...], names: Collection[str]) -> tuple[Searches, ...]:
    """A search can find whatever is declared, so a tool that has left must leave the results that named it too."""

    def pruned(block: Hidden) -> Hidden:
        still = [name for name in block.found or () if name in names]
        return block if len(still) == len(block.found or ()) else keeping(block, still)

    return tuple(structs.replace(searches, blocks=tuple(map(pruned, searches.blocks))) for searches in kept)


def found_by(kept: tuple[Searches, ...], since: int = 0) -> set[str]:
    return {
        name for searches in kept if searches.at >= since for block in searches.blocks for name in block.found or ()
    }


def put_back(request: Request, kept: tuple[Searches, ...]) -> dict[int, Additions]:
    additions: dict[int, Additions] = {}
    for searches in kept:
        turn = turn_around(request, searches.at)
        for number, index, block in positions(turn_blocks(request, turn), searches.blocks):
            additions.setdefault(turn[number], Additions()).blocks.append((index, block.source))
    return additions
