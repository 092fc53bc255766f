"""Text and identifiers split into words."""

import re
import unicodedata
from itertools import pairwise

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, where spaces do not mark the words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
# Indic vowel signs are not letters to `\w`, so their blocks are listed.
_RUN = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0970-\u0dff])+)")
# Splits getURL and URLParser, but not URLs.
_CASE_CHANGE = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s(?![a-z]))[a-z])")
_ACCENT = re.compile("[\u0300-\u036f]")


def words(text: str) -> list[str]:
    """Lower-case words without accents. Unspaced scripts give overlapping pairs of characters."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))
    found: list[str] = []
    for unspaced, word in _RUN.findall(_CASE_CHANGE.sub(" ", text).casefold()):
        found += joined_pairs(list(unspaced)) if len(unspaced) > 1 else [unspaced or word]
    return found


def joined_pairs(parts: list[str]) -> list[str]:
    return [first + second for first, second in pairwise(parts)]


def unspaced_characters(text: str) -> list[str]:
    """Each can be a word by itself."""
    return [] if text.isascii() else [character for unspaced, _ in _RUN.findall(text) for character in unspaced]


def squash(text: str) -> str:
    """The same for `find_symbol`, `findSymbol` and `Find symbol`."""
    return "".join(words(text))
