"""Earlier requests as their client sent them. A parent is found by comparing those, before anything is deferred."""

from msgspec import structs

from keepwarm.api.system import System
from keepwarm.lineage.parents import Candidate, Index, Match
from keepwarm.rewrite.carry_text import text_in_force
from keepwarm.rewrite.state import State, Trace, Turn


class AsTheClientSent:
    """An Index without what a stage put into the head of a request before it was planned."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._stored: dict[int, Candidate] = {}

    def with_clue(self, key: int, variant: int | None = None, /) -> list[Candidate]:
        return [self._seen(c) if c.trace.sent_forms else c for c in self._index.with_clue(key, variant)]

    def _seen(self, candidate: Candidate) -> Candidate:
        self._stored[candidate.id] = candidate
        return structs.replace(candidate, trace=candidate.trace.as_sent())

    def turn(self, candidate: Candidate, /) -> Turn:
        turn = self._index.turn(candidate)
        if not candidate.trace.sent_forms:
            return turn
        text = text_in_force(turn.state, turn.state.insertions, turn.trace.compacted_at)
        theirs = "".join(text.split("\n", turn.trace.lines_added)[turn.trace.lines_added :])
        tools = turn.own_tools if turn.state.deferral else turn.offered
        return Turn(State(system=System(text=theirs)), tools, tools, turn.trace)

    def continuations(self, candidate: Candidate, /) -> list[tuple[Trace, bool]]:
        return [(trace.as_sent(), failed) for trace, failed in self._index.continuations(candidate)]

    def as_stored(self, match: Match | None) -> Match | None:
        stored = self._stored.get(match.candidate.id) if match else None
        return structs.replace(match, candidate=stored) if match and stored else match
