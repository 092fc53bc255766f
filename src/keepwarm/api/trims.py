"""Whether one message is another with parts taken out, and nothing new said.

Only what is recognised is a trim. A correction, a summary or a redaction is shorter too, but the model must see it.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from msgspec import Raw

from keepwarm.api.codec import Json, decode, encode
from keepwarm.api.messages import THINKING, Message, with_markers
from keepwarm.api.spelling import CALLS

_T = TypeVar("_T")
_Block = dict[str, Any]

_LEAST_TRIM = 100  # characters. Taking fewer out of a text that partly stays is rewording it.
_LONGEST_NOTE = 160
_MEDIA = ("image", "document", "search_result")
_ONLY_DOTS = re.compile(r"[\s.…]*|\s*[\[(<][.…]+[\])>]\s*")
_WORD = re.compile(r"[^\W\d]\w*")
_SET_APART = re.compile(r"[\[(<…]|\.\.\.")
_ASIDE = re.compile(r"[\[(<][^\[(<\])>]+[\])>]")
_SHORTENED = re.compile(r"(?:truncat|omit|elid|prun|trim|snip|shorten)[a-z]{0,4}")
_GONE = re.compile(
    r"(?:clear|remov|cut|drop|strip|evict|expir|hidden|compact|delet|discard|blank|more|longer)[a-z]{0,4}"
)
_MEDIA_NOTE = re.compile(r"\s*[\[(<](?:old |earlier |previous )?(?:image|screenshot|document|placeholder)[\])>]\s*")
# Any other word in a note may be news to the model, or name what was redacted. An identifier, as of a tool, is neither.
_FILLER = re.compile(
    r"\w+_\w+|(?:a|above|again|ago|already|an|and|are|as|at|available|be|because|been|block|brevity|budget|by|byte|call"
    r"|char|character|content|context|conversation|data|document|due|earlier|end|file|for|from|full|has|have|here|history"
    r"|if|image|in|input|is|it|item|kb|keep|large|length|limit|line|long|management|mb|message|middle|needed|no|not"
    r"|observation|of|off|old|older|original|out|output|previous|prior|re|reduce|remaining|rerun|response|rest|result|row"
    r"|run|save|screenshot|see|shown|size|space|stale|text|the|this|to|token|too|tool|total|turn|usage|use|was|were"
    r"|window|word)s?"
)


def is_trim(old: Json, new: Json) -> bool:
    """Thinking and markers aside."""
    before, after = decode(old), decode(new)
    blocks = _blocks(before.pop("content", None)), _blocks(after.pop("content", None))
    return before == after and is_subsequence(*blocks, _block_is_trim)


def has_a_note(source: Json) -> bool:
    """Whether a message says that something of it was left out, or has an emptied call or result."""
    return _holds_a_note(decode(source).get("content"))


def _holds_a_note(content: Any) -> bool:
    """Inside a result the content has not been checked, and may have any shape."""
    if isinstance(content, list):
        return not content or any(_block_has_a_note(block) for block in content if isinstance(block, dict))
    return _text_has_a_note(str(content or "").strip())


def _block_has_a_note(block: _Block) -> bool:
    if block.get("type") in CALLS:
        return not block.get("input")
    key = {"text": "text", "tool_result": "content"}.get(str(block.get("type")))
    return key is not None and _holds_a_note(block.get(key))


def _text_has_a_note(text: str) -> bool:
    return text.endswith(("...", "…")) or any(map(_is_note, [text, *_ASIDE.findall(text)]))


def is_subsequence(old: Sequence[_T], new: Sequence[_T], stands_for: Callable[[_T, _T], bool]) -> bool:
    """Whether each of `new` stands for one of `old`, in order. Clients trim the front, so it goes from the end."""
    remaining = reversed(old)
    return all(any(stands_for(before, after) for before in remaining) for after in reversed(new))


def common_start(one: Sequence[object], other: Sequence[object]) -> int:
    """The length of the start that they share."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda at: one[: at + 1] != other[: at + 1])


def without_markers(source: Raw, message: Message) -> Raw:
    removals = [(index, None, is_deep) for index, _, is_deep in message.markers]
    return with_markers(source, removals) if removals else source


def _blocks(content: Any) -> list[_Block]:
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    return [
        {key: value for key, value in block.items() if value and key != "cache_control"}
        for block in blocks
        if block["type"] not in THINKING
    ]


def _block_is_trim(old: _Block, new: _Block) -> bool:
    if old == new:
        return True
    if new["type"] == "text":
        text = new.get("text", "")
        if old["type"] in _MEDIA:
            return _is_note(text)
        adds_nothing = all(old.get(key) == value for key, value in new.items() if key != "text")
        return adds_nothing and _text_is_trim(old.get("text", ""), text)
    if new["type"] == "tool_result" and _same_but_for("content", old, new):
        return _result_is_trim(_blocks(old.get("content")), _blocks(new.get("content")))
    if new["type"] in CALLS and _same_but_for("input", old, new):
        return _input_is_trim(old.get("input", {}), new.get("input", {}))
    return False


def _same_but_for(key: str, old: _Block, new: _Block) -> bool:
    return old | {key: None} == new | {key: None}


def _result_is_trim(old: list[_Block], new: list[_Block]) -> bool:
    is_blanked = len(new) == 1 and _is_note(new[0].get("text", "?")) and len(encode(new)) < len(encode(old))
    return is_blanked or is_subsequence(old, new, _block_is_trim)


def _input_is_trim(old: Any, new: Any) -> bool:
    """Emptied, or with long values cut short. With one argument missing it would be another call."""
    if old == new or new == {}:
        return True
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_input_is_trim(old[key], new[key]) for key in old)
    return isinstance(old, str) and isinstance(new, str) and len(old) >= _LEAST_TRIM and _text_is_trim(old, new)


def _text_is_trim(old: str, new: str) -> bool:
    """A note in place of all of it, or its start and its end around such a note."""
    if len(new) >= len(old):
        return old == new
    if _is_note(new):
        return True
    start = common_start(old, new)
    end = common_start(old[start:][::-1], new[start:][::-1])
    if len(old) - start - end < _LEAST_TRIM:
        return False
    # The note may begin or end with the letters that the old text happens to have there.
    starts, ends = (start, _word_edge(new, start)), (end, _word_edge(new[::-1], end))
    return any(_is_note(new[first : len(new) - last]) for first in starts for last in ends)


def _word_edge(text: str, at: int) -> int:
    while at and text[at - 1].isalpha():
        at -= 1
    return at


def _is_note(text: str) -> bool:
    """Whether it says only that something was left out: nothing, dots, `[image]`, `[312 lines truncated]`."""
    if len(text) > _LONGEST_NOTE:
        return False
    if _ONLY_DOTS.fullmatch(text) or _MEDIA_NOTE.fullmatch(text.lower()):
        return True
    words = _WORD.findall(text.lower())
    says_shortened, says_gone = (any(map(kind.fullmatch, words)) for kind in (_SHORTENED, _GONE))
    # "3 rows deleted" is a result, and "[3 rows deleted]" a note.
    is_a_note = says_shortened or (says_gone and bool(_SET_APART.search(text) or not re.search(r"\d", text)))
    return is_a_note and all(_FILLER.fullmatch(w) or _SHORTENED.fullmatch(w) or _GONE.fullmatch(w) for w in words)
