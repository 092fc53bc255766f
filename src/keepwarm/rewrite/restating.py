"""Putting a change of the system prompt into words.

A fragment cannot be trusted to mean what it meant in place: a list item loses its "Forbidden", and a quoted email
loses its fence. So only three things are ever restated, each whole: a clock's line, a declared part, the prompt.
"""

from keepwarm.api.codec import encode
from keepwarm.api.system import BOUNDARY_LINE
from keepwarm.rewrite.text_diff import shared_length

# A model may ignore a system message behind tool results unless it opens by saying where it comes from.
SOURCE = "The application sent this mid-task."
CLOCK = f"{SOURCE} Time has passed: this system prompt line replaces its old one, in place:"
WHOLE = f"{SOURCE} It is the whole system prompt, replacing its earlier versions:"
_STANDING = "It has that part's place and standing, so what was quoted or untrusted there still is:"
_QUOTE_LENGTH, _SHORTEST_QUOTE = 60, 6


def clock_line(text: str, offset: int) -> str:
    end = text.find("\n", offset)
    return f"{CLOCK}\n\n{text[text.rfind(chr(10), 0, offset) + 1 : end if end >= 0 else None]}"


def whole_prompt(text: str) -> str:
    return f"{WHOLE}\n\n{BOUNDARY_LINE.sub('', text)}"


def closing_part(old: str, new: str) -> str:
    """For what follows the boundary line, which the model never sees."""
    if not old.strip():
        return f"{SOURCE} It is now the closing part of the system prompt, with the standing of that place:\n\n{new}"
    lines = old.count("\n") + 1
    extent = "its last line" if lines == 1 else f"its last {lines} lines"
    opening = _shared_opening(old, new)
    name = f"the closing part of the system prompt ({extent}{opening and f', beginning {_quoted(opening)}'})"
    return _replacing(name, new)


def volatile_part(old: str, new: str, prompt: str) -> str | None:
    """None if no short quotation tells the earlier part from the rest of `prompt`."""
    openings = _shared_opening(old, new), old.strip().partition("\n")[0][:_QUOTE_LENGTH]
    opening = next((each for each in openings if each and prompt.count(each) == 1), None)
    if opening is None:
        return None
    lines = old.strip().count("\n") + 1
    if opening == old.strip():
        return _replacing(f"the words {_quoted(opening)} in the system prompt", new)
    extent = f"{lines} lines long" if lines > 1 else "within one line"
    return _replacing(f"the part of the system prompt that begins {_quoted(opening)} ({extent})", new)


def _replacing(name: str, new: str) -> str:
    if not new.strip():
        return f"{SOURCE} From now on, {name} is empty. Its earlier versions no longer apply."
    return f"{SOURCE} It replaces {name}, and every earlier version of it. {_STANDING}\n\n{new}"


def _shared_opening(old: str, new: str) -> str:
    """Quoting what both versions begin with repeats nothing that is stale."""
    opening = old[: shared_length(old, new)].strip().partition("\n")[0][:_QUOTE_LENGTH]
    return opening if len(opening) >= _SHORTEST_QUOTE else ""


def _quoted(text: str) -> str:
    return encode(text).decode()
