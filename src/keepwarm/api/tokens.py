"""Estimating tokens from text. Only the API can count them exactly."""

import string

from keepwarm.api.profiles import Profile

MEDIA_TOKENS = 1600  # an image or a PDF, whatever its size
TOOL_PROMPT_BEFORE_SYSTEM = 180  # The rest of the hidden tool prompt comes after the system prompt.
_TOOL_FRAME_TOKENS = 12

# Tokens for each byte of a kind, fitted to recorded replies from models that average 4.1 bytes a token.
_FITTED_BYTES_PER_TOKEN = 4.1
_SPACE, _LETTER, _SYMBOL = 0.82, 0.058, 0.74
_LONGEST_WORD, _EXCESS_LETTER = 9, 0.19  # Longer runs of letters are not words.
_LETTERS = string.ascii_letters.encode()


def text_tokens(text: bytes) -> float:
    """Before `scale_for`. Bytes alone would be half as much again on plain words, and too few on numbers."""
    rest = text.translate(None, _LETTERS)
    letters, spaces = len(text) - len(rest), rest.count(b" ")
    excess = max(0, letters - _LONGEST_WORD * (len(rest) + 1))
    tokens = spaces * _SPACE + letters * _LETTER + (len(rest) - spaces) * _SYMBOL + excess * _EXCESS_LETTER
    return min(tokens, len(text) / 2)


def tool_tokens(definition: bytes) -> float:
    return _TOOL_FRAME_TOKENS + text_tokens(definition)


def scale_for(profile: Profile) -> float:
    """What this model's tokenizer makes of the same text."""
    return _FITTED_BYTES_PER_TOKEN / profile.model.bytes_per_token
