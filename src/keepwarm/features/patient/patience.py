"""Patient history: which of a client's edits may be held back, and until when."""

from collections.abc import Callable
from typing import NamedTuple

from keepwarm.api.codec import fingerprint
from keepwarm.api.layout import INSERTED, as_sent
from keepwarm.api.limits import LIFETIME_SECONDS
from keepwarm.api.markers import MESSAGES
from keepwarm.api.messages import Message
from keepwarm.api.request import Request
from keepwarm.api.trims import is_subsequence, is_trim
from keepwarm.cost.forecast import Rates
from keepwarm.rewrite.changes import obstacles
from keepwarm.rewrite.inputs import Inputs, Plan
from keepwarm.rewrite.state import Parent

CHOSEN = "chosen"  # the name on the ledger's note of a trim whose moment keepwarm chose
_MOST_GROWTH = 1.9  # The promise is twice the client's prompt, and sizes are estimates.
_NEAR = 0.9

Verdicts = Callable[[bytes, Callable[[], bool]], bool]  # remembers an answer under a key


class Sizes(NamedTuple):
    """Estimated tokens."""

    own: int  # the client's prompt
    held: int  # what holding back adds to it
    rewritten: int  # what a trim would have to write again
    new: int  # the messages since the parent


def key_of(message: Message) -> bytes:
    """The digest ignores thinking, and dropping that is a trim too."""
    return message.digest + b"".join([clue.to_bytes(8) for clue in message.thinking])


def digest_of(keys: list[bytes]) -> int:
    return fingerprint(b"".join(keys))


def is_proven(parent: Parent, *, names_user: bool) -> bool:
    """Text that the request does not hold goes back in, so a likely parent is not enough."""
    is_own = parent.trusted and parent.kinship == "conversation" and not parent.bypassed
    return is_own and (names_user or bool(parent.proof))


def is_cold(parent: Parent) -> bool:
    """A parent without markers is not cold yet: keepwarm marks a history once it has stopped changing."""
    return parent.age >= text_lifetime(parent.turn.trace.lifetime)


def text_lifetime(cache_lifetime: int) -> int:
    return max(cache_lifetime, LIFETIME_SECONDS["5m"])


class Comparison(NamedTuple):
    """The first `sent_end` messages of `sent` were the parent's, and the client's `own` has `seen` in their place."""

    sent: Request
    sent_end: int
    own: Request
    seen: int
    verdicts: Verdicts

    def has_only_trims(self, start: int = 0, own_start: int = 0) -> bool:
        """Whether the client's messages are the parent's, less removals and shortenings."""
        intact: set[int] = set()

        def stands_for(old: int, new: int) -> bool:
            before, after = self.sent.messages[old], self.own.messages[new]
            if before.role != after.role or not set(after.thinking) <= set(before.thinking):
                return False
            if before.digest == after.digest:
                intact.add(old)
                return True
            is_same_step = set(after.results) <= set(before.results) and set(after.calls) <= set(before.calls)
            key = before.digest + after.digest
            return is_same_step and self.verdicts(key, lambda: is_trim(self.sent.history[old], self.own.history[new]))

        parents = range(start, self.sent_end)
        if not is_subsequence(parents, range(own_start, self.seen), stands_for):
            return False
        return not any(_directs(self.sent.messages[index]) for index in parents if index not in intact)

    def trim_input(self) -> tuple[int, int] | None:
        """Where the parent's last turn starts in each, if the client has trimmed a note such as a reminder out of it.

        That is not old content, and held back it would pile up.
        """
        start, own_start = _start_of_last_input(self.sent, self.sent_end), _start_of_last_input(self.own, self.seen)
        before, after = self.sent.messages[start : self.sent_end], self.own.messages[own_start : self.seen]
        said, still_said = ([m.digest for m in side if m.new_input or m.role == "system"] for side in (before, after))
        if said == still_said or not (before and still_said) or before[0].results != after[0].results:
            return None
        return (start, own_start) if self.has_only_trims(start, own_start) else None


def _directs(message: Message) -> bool:
    """Putting such a message back would bring back an instruction or a tool that the client withdrew."""
    is_lasting_instruction = message.role == "system" and any(block.markable for block in message.blocks)
    return bool(is_lasting_instruction or message.events or message.listings or message.effort)


def _start_of_last_input(request: Request, count: int) -> int:
    """The tool calls that it led to belong to the same turn."""
    last = next((index for index in reversed(range(count)) if request.messages[index].new_input), count)
    return next((index + 1 for index in reversed(range(last)) if request.messages[index].role == "assistant"), 0)


def measure(inputs: Inputs, patient: Request, seen: int) -> Sizes:
    own = inputs.request
    pairs = enumerate(zip(own.messages[:seen], patient.messages, strict=False))
    first_trim = next((index for index, (a, b) in pairs if key_of(a) != key_of(b)), seen)
    layout, longer = as_sent(own, inputs.profile), as_sent(patient, inputs.profile)
    untrimmed, earlier = (layout.tokens_at((MESSAGES, index, INSERTED)) for index in (first_trim, seen))
    held = max(0, longer.tokens - layout.tokens)
    return Sizes(*map(round, (layout.tokens, held, earlier - untrimmed, layout.tokens - earlier)))


def holding_cost(inputs: Inputs, parent: Parent, sizes: Sizes) -> float:
    """Of reading what was held back, since the last trim and with this request, in uncached tokens."""
    trace = parent.turn.trace
    return trace.kept.holding_cost + sizes.held * Rates.of(inputs.profile.model).read


def why_trim(inputs: Inputs, parent: Parent, sizes: Sizes) -> str | None:
    """None while holding back is the better choice."""
    request, model = inputs.request, inputs.profile.model
    if request.repeat_token:
        return None  # The API compares it with the request before.
    if sizes.own + sizes.held > _MOST_GROWTH * sizes.own:
        return "the prompt would grow to nearly twice what the client sent"
    prompt = max(sizes.own + sizes.held, parent.usage.prompt + sizes.new if parent.usage else 0)
    if prompt + request.max_tokens > _NEAR * model.context_window:
        return "the prompt would nearly fill the context window"
    if model.long_prompt_tokens and prompt > _NEAR * model.long_prompt_tokens >= prompt - sizes.held:
        return "the prompt would nearly reach the length at which the price goes up"
    # A trim costs the thinking, which the model needs most in the middle of its tool calls.
    if model.binds_thinking and not request.messages[request.end - 1].new_input:
        turn_began = next((i for i in reversed(range(request.end)) if request.messages[i].new_input), 0)
        if request.replays_thinking(parent.turn.state.stripped, turn_began):
            return None
    # Trimming when the reads have cost one rewrite is the best rhythm for a steady window, and never twice the best.
    one_miss = sizes.rewritten * Rates.of(inputs.profile.model).miss(parent.turn.trace.lifetime)
    if holding_cost(inputs, parent, sizes) >= one_miss:
        return "sending the trimmed text has by now cost as much as one miss"
    return None


def why_useless(plan: Plan) -> str | None:
    """The plan for a request that holds trims back may show that nothing is gained by it."""
    if plan.action == "rebased" or obstacles(plan.changes) - {"history_changed", "marker_changed"}:
        return "another change loses the cache anyway"
    return None if plan.turn.trace.entries else "the messages are not cached"
