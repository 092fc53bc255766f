"""Messages of filler, as large as a ledger's were, and cut or rewritten where those were."""

from itertools import accumulate
from typing import Any, NamedTuple

import msgspec

from keepwarm.analysis.explain.rows import differing_messages, outlines_of, trace_of
from keepwarm.analysis.explain.sharing import text_tokens
from keepwarm.api.messages import outline_has_image
from keepwarm.api.profiles import Profile
from keepwarm.api.tokens import MEDIA_TOKENS
from keepwarm.store.ledger import Row

_WORDS = "some words, and more "
_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
_FRAME_TOKENS = {"text": 4, "tool_use": 50, "tool_result": 20}
_MOST_MESSAGES = 400  # of a history that keepwarm first saw halfway
_SHORTENED = 0.7  # A prompt that grew by less than this share of its usual step had old content taken out.


class Filler(NamedTuple):
    role: str
    name: str  # makes its text unlike any other's
    words: int  # tokens of text
    calls: tuple[tuple[str, str], ...] = ()  # the id and name of each tool call that it makes or answers
    is_signed: bool = False
    has_image: bool = False

    def blocks(self, profile: Profile) -> list[dict[str, Any]]:
        kind = "text" if not self.calls else "tool_use" if self.role == "assistant" else "tool_result"
        tokens = max(0, self.words - _FRAME_TOKENS[kind] * max(1, len(self.calls)))
        text = f"{self.name} {_WORDS * (100 * tokens // text_tokens(_WORDS * 100, profile))}"
        content: list[dict[str, Any]] = [{"type": "text", "text": text}, *[dict(_IMAGE)] * self.has_image]
        if kind == "text":
            return [*[{"type": "thinking", "thinking": "", "signature": self.name}] * self.is_signed, *content]
        # The first call has all the content.
        if kind == "tool_use":
            inputs = zip(self.calls, [text, *["."] * len(self.calls)], strict=False)
            return [{"type": kind, "id": call, "name": name, "input": {"x": said}} for (call, name), said in inputs]
        results = zip(self.calls, [content, *["."] * len(self.calls)], strict=False)
        return [{"type": kind, "tool_use_id": call, "content": said} for (call, _), said in results]


class History(NamedTuple):
    row: Row
    messages: list[Filler]
    usual_step: int = 0  # how much the text grew on the last request that edited nothing


def reply_to(row: Row, child: Row | None) -> Filler:
    """The next request shows which tools were called, and whether the reply held thinking that proves it."""
    results = msgspec.json.decode(child.results, type=list[tuple[str, bool]]) if child else []
    calls = tuple((f"toolu_{row.id}_{index}", name or "tool") for index, (name, _) in enumerate(results))
    is_signed = bool(child and not calls and trace_of(child).proof not in (0, trace_of(row).proof))
    return Filler("assistant", f"reply {row.id}", row.output_tokens or 0, calls, is_signed)


def history_of(row: Row, size: int, read: int, parent: History | None) -> History:
    """Its messages had `size` tokens, of which the first `read` came from the cache."""
    trace, changes = trace_of(row), {change.kind for change in row.change_list}
    if parent is None or "compaction" in changes:
        count = min(max(trace.end, 1), _MOST_MESSAGES) | 1
        return History(
            row, [Filler(("user", "assistant")[n % 2], f"{row.id}.{n}", size // count) for n in range(count)]
        )
    has_image = outline_has_image(outlines_of(trace).get(trace.end - 1, b""))
    size -= MEDIA_TOKENS * has_image
    # Thinking that is left out is no change to the planner, but the cache is lost from there on.
    lost_its_thinking = "respelled" not in changes and bool(differing_messages(trace_of(parent.row), trace))
    if "history_changed" in changes or lost_its_thinking:
        kept, usual_step = _edited(parent, row, size, read), parent.usual_step
    else:
        kept, usual_step = parent.messages, size - _tokens(parent.messages)
    reply = reply_to(parent.row, row)
    words = max(0, size - _tokens(kept) - reply.words)
    answer = Filler("user", f"answer {row.id}", words, reply.calls, has_image=has_image)
    return History(row, [*kept, reply, answer], usual_step)


def _edited(parent: History, row: Row, size: int, read: int) -> list[Filler]:
    """What the request kept of its parent's messages."""
    trace, parent_trace = trace_of(row), trace_of(parent.row)
    kept, end = [*parent.messages], parent_trace.end
    before, after = outlines_of(parent_trace), outlines_of(trace)
    differing = differing_messages(parent_trace, trace)
    # These count from the end, since the filler of a long history has fewer messages.
    places = {index - end + len(kept): index for index in differing if index - end + len(kept) >= 0}
    unread = [at for at, total in enumerate(accumulate(_tokens([each]) for each in kept)) if total > read]
    edited = [*places] or unread[:1] or [len(kept) - 1]
    if (dropped := end + 2 - trace.end) > 0:
        start = edited[0] if places and differing[0] > min(before) else 0
        kept = kept[:start] + kept[start + dropped :]
        if kept and not {*[*after.values()][:-2]} <= {*before.values()}:  # A summary may have taken their place.
            at = min(start, len(kept) - 1)
            kept[at] = kept[at]._replace(name=f"{row.id} again")
        return kept
    for at in [at for at in places if kept[at].has_image and not outline_has_image(after[places[at]])]:
        kept[at] = kept[at]._replace(has_image=False)
        edited.remove(at)
    step = size - _tokens(kept)
    is_shortened = step < _SHORTENED * parent.usual_step
    for at in edited:
        shrinks = is_shortened and at < len(kept) - 1
        if shrinks:
            kept[at] = kept[at]._replace(words=max(0, kept[at].words - (parent.usual_step - step) // len(edited)))
        if not (shrinks and trace.edit_left_a_note):  # A summary is shorter too, but cannot be held back.
            kept[at] = kept[at]._replace(name=f"{row.id} again")
    return kept


def _tokens(messages: list[Filler]) -> int:
    return sum(message.words + MEDIA_TOKENS * message.has_image for message in messages)
