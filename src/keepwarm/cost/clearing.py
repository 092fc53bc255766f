"""What `context_management` has the server clear from the history. No request shows it, but each reply says how much.

Whenever that amount moves, the cached messages are lost, with keepwarm or without.
"""

from typing import NamedTuple

from keepwarm.api.limits import LONG
from keepwarm.cost.cache_map import Entry, key_in
from keepwarm.rewrite.inputs import Inputs

_HABIT = 2  # requests in a row


class Cleared(NamedTuple):
    tokens: int = 0
    moves: int = 0  # how many requests in a row, up to this one, had another amount than the one before

    def sighting(self, inputs: Inputs) -> dict[int, Entry]:
        note = self.tokens * (_HABIT + 1) + self.moves
        return {_key(inputs, inputs.request.end): Entry(inputs.now + LONG, inputs.now, note)} if self.tokens else {}


def after_the_reply(inputs: Inputs, tokens: int) -> Cleared:
    if not tokens:
        return Cleared()
    before = _of_the_parent(inputs)
    return Cleared(tokens, 0 if tokens == before.tokens else min(before.moves + 1, _HABIT))


def may_happen(inputs: Inputs) -> bool:
    """Whether the server may clear or summarise the history, or drop its thinking as older models do."""
    request = inputs.request
    drops_thinking = request.has_thinking_budget and not inputs.profile.model.keeps_earlier_thinking
    return drops_thinking or bool(request.fields.get("context_management"))


def keeps_moving(inputs: Inputs) -> bool:
    """If so, no entry of the messages will be read."""
    return inputs.request.asks_for_clearing and _of_the_parent(inputs).moves == _HABIT


def _of_the_parent(inputs: Inputs) -> Cleared:
    if inputs.parent is None:
        return Cleared()
    entry = inputs.cache.find([key := _key(inputs, inputs.parent.turn.trace.end)]).get(key)
    return Cleared(*divmod(entry.note, _HABIT + 1)) if entry else Cleared()


def _key(inputs: Inputs, end: int) -> int:
    return key_in("cleared", inputs.request.prefix(end))
