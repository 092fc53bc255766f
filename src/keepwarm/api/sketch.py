"""A few bytes that tell how much text two requests' messages have in common, wherever it stands in each.

A sketch is a sample of the sentences, chosen by their hashes, so that both requests choose the same ones. It holds 16
bits of each hash, from which no text can be read.
"""

from heapq import nsmallest
from operator import truediv
from struct import Struct

from xxhash import xxh3_64_intdigest

from keepwarm.api.request import Request

_SAMPLED = 16
_SHORTEST_BYTES = 24  # A shorter piece is JSON's own, or a phrase that any text may have.
_ENTRY, _WHOLE = Struct(">HH"), 0xFFFF  # part of a sentence's hash, and the share of the text that it stands for


def sketch_of(request: Request) -> bytes:
    source = b"".join([request.history[index] for index in range(request.end)])
    strings = source.replace(b"\\n", b'"').replace(b". ", b'"').split(b'"')
    sentences = [*{each for each in strings if len(each) >= _SHORTEST_BYTES}]
    hashes, sizes = [*map(xxh3_64_intdigest, sentences)], [*map(len, sentences)]
    # This is priority sampling: a longer sentence is likelier to be taken, and each stands for those left out.
    ranked = nsmallest(_SAMPLED + 1, zip(map(truediv, hashes, sizes), hashes, sizes, strict=True))
    least = 2**64 / ranked.pop()[0] if len(ranked) > _SAMPLED else 0
    weights = {digest & 0xFFFF: max(size, least) for _, digest, size in ranked}
    # What is in shorter pieces, such as a table, is not sampled, and counts as the request's own.
    scale = _WHOLE * sum(sizes) / len(source) / sum(weights.values()) if weights else 0
    return b"".join([_ENTRY.pack(digest, int(weight * scale)) for digest, weight in weights.items()])


def common_share(own: bytes, *others: bytes) -> float:
    """Roughly how much of the text behind `own` is also in every one of the others."""
    theirs = set.intersection(*({digest for digest, _ in _ENTRY.iter_unpack(other)} for other in others))
    common: int = sum(weight for digest, weight in _ENTRY.iter_unpack(own) if digest in theirs)
    return common / _WHOLE
