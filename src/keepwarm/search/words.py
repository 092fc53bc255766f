"""Text and identifiers split into words."""

import re
import unicodedata

# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, where spaces do not mark the words.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
# Indic vowel signs are not letters to `\w`, so their blocks are listed.
_RUN = re.compile(rf"([{_UNSPACED}]+)|((?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0970-\u0dff])+)")
_CASE_CHANGE = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z](?!s(?![a-z]))[a-z])")
_ACCENT = re.compile("[\u0300-\u036f]")

STOP_WORDS = frozenset(
    """a about also am an and any are as at be been but by can could d did do does for from had has have he her here
    him his how i if in into is it its just ll m may me might must my of on or our please re s shall she should so some
    such t than that the their them then there these they this those to too us ve very was we were what when where which
    while who whom why will with would you your""".split()  # noqa: SIM905
)


def words(text: str) -> list[str]:
    """Lower-case words without accents. `GitHub` gives git, hub and github; unspaced scripts give character pairs."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))
    found: list[str] = []
    for unspaced, run in _RUN.findall(text):
        if unspaced:
            found += unspaced
            found += (unspaced[start : start + 2] for start in range(len(unspaced) - 1))
        else:
            parts = _CASE_CHANGE.split(run)
            found += map(str.casefold, [*parts, run] if len(parts) > 1 else parts)
    return found
