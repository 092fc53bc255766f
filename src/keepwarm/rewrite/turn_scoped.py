"""Which changes of a declared part go as turn-scoped messages, which the model sees only until the next user turn.

Such a message is paid for in full on each request, but leaves nothing behind. A lasting one is paid for once, and
then stays in the prompt however stale. So a part that keeps changing is turn-scoped, and one that has settled lasts.
"""

from keepwarm.api.codec import fingerprint
from keepwarm.api.profiles import TURN_SCOPED_BETA
from keepwarm.api.system import BOUNDARY
from keepwarm.rewrite.carry_text import TextChange
from keepwarm.rewrite.inputs import Inputs
from keepwarm.rewrite.state import Route, State, Trace

_LARGE_TOKENS = 400  # A part this large is turn-scoped from its first change, since a stale copy would weigh.
_REMEMBERED = 0xFF  # eight requests


def may_be_needed(inputs: Inputs, avoided: frozenset[Route]) -> bool:
    """The set of betas is part of the cache key, so this one must be there from the first request."""
    declares_parts = bool(inputs.options.volatile) or BOUNDARY in inputs.request.system.text
    can_replace = inputs.profile.model.later_system_overrides and inputs.options.instructions != "off"
    return declares_parts and can_replace and inputs.may_use("turn-scoped", avoided)


def history(parent: Trace, text: TextChange | None) -> tuple[int, int]:
    """The next values of `Trace.parts` and `Trace.part_changes`."""
    parts = fingerprint("".join(text.parts).encode()) if text and text.parts else 0
    changed = bool(parts) and parts != parent.parts
    return parts, (parent.part_changes << 1 | changed) & _REMEMBERED


def suits(inputs: Inputs, state: State, text: TextChange, changes: int) -> bool:
    has_the_beta = TURN_SCOPED_BETA in (*state.betas, *inputs.request.betas)
    if not (text.parts and has_the_beta and inputs.may_use("turn-scoped", state.avoided)):
        return False
    # The message stays on the wire once its text is withdrawn, which only a named user's conversation allows.
    names_no_user = inputs.parent is not None and inputs.parent.unnamed is not None
    if names_no_user or not inputs.profile.model.later_system_overrides:
        return False
    keeps_changing = changes & 0b11 == 0b11 or changes.bit_count() >= 3
    # Retrieved text stays the same through the tool calls of one turn, and changes with the next question.
    same_turn = changes & 0b1111 and not inputs.request.messages[inputs.request.end - 1].new_input
    is_large = inputs.profile.tokens(sum(map(len, text.parts))) >= _LARGE_TOKENS
    return keeps_changing or (is_large and bool(changes & 1 or same_turn))
