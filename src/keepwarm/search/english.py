"""What keyword search knows of English."""

import Stemmer


def _split(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Shorter than the usual lists: off, up, down, out, all and not tell one tool from another.
STOP_WORDS = _split(
    """a about also am an and any are as at be been but by can could d did do does for from had has have he her here
    him his how i if in into is it its just ll m may me might must my of on or our please re s shall she should so some
    such t than that the their them then there these they this those to too us ve very was we were what when where which
    while who whom why will with would you your"""
)

# Common in requests and rare in definitions, so rarity alone would take them for the subject.
FILLER = _split(
    """able anything give hello help hey hi know like looking need provide really something specific tell thanks use
    using want wondering"""
)

# The operations that most APIs have, and the nouns that they shorten.
_SYNONYM_GROUPS = (
    "create make add new generate build",
    "delete remove erase drop destroy",
    "get show fetch retrieve read view display",
    "list show enumerate",
    "update edit modify change set",
    "search find lookup query look",
    "run execute",
    "write save store",
    "image picture photo",
    "folder directory dir",
    "repo repository",
    "database db",
    "config configuration settings",
    "info information details",
    "doc document documentation",
    "app application",
    "email mail",
)


def stems(words: list[str]) -> list[str]:
    """Marked, so that a stem never equals an exact word."""
    # A stemmer cannot be shared between threads, and costs little to make.
    return ["~" + stem for stem in Stemmer.Stemmer("english", 0).stemWords(words)]


_GROUPS = [stems(group.split()) for group in _SYNONYM_GROUPS]
SYNONYMS = {
    stem: sorted({other for group in _GROUPS if stem in group for other in group} - {stem})
    for members in _GROUPS
    for stem in members
}
