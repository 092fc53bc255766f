"""How two wire requests differ. Each piece is shown once, though every later request repeats it."""

from difflib import unified_diff

import msgspec

from keepwarm.api.codec import fields_of, fingerprint, hide_surrogates, items_of
from keepwarm.engine import Wire
from keepwarm.text import printable, shorten

_MAX_LINES = 30
_MAX_COMPARED = 2000  # lines; difflib takes quadratic time


class Differences:
    def __init__(self) -> None:
        self._shown: set[int] = set()

    def between(self, old: Wire, new: Wire) -> list[str]:
        lines = []
        before, after = _pieces(old), _pieces(new)
        for field in before | after:
            one, other = before.get(field, []), after.get(field, [])
            gone, came = self._news(one, other), self._news(other, one)
            if diff := [*unified_diff(gone, came, n=1, lineterm="")][3:]:
                lines += [f"@@ {field}", *("..." if line.startswith("@@") else line for line in diff)]
        more = [f"... and {len(lines) - _MAX_LINES} more lines"] if len(lines) > _MAX_LINES else []
        return [shorten(printable(line), 200) for line in lines[:_MAX_LINES]] + more

    def _news(self, pieces: list[bytes], others: list[bytes]) -> list[str]:
        common, lines = set(others), list[str]()
        for piece in pieces:
            if piece not in common and (mark := fingerprint(piece)) not in self._shown:
                self._shown.add(mark)
                lines += msgspec.json.format(piece, indent=1).decode().replace("\\n", "\n").split("\n")
        return lines[:_MAX_COMPARED]


def _pieces(wire: Wire) -> dict[str, list[bytes]]:
    pieces = {"anthropic-beta": [msgspec.json.encode(beta) for beta in wire.betas]}
    for name, value in fields_of(hide_surrogates(wire.body)).items():
        pieces[name] = [*map(bytes, items_of(value))] if memoryview(value)[0] == ord("[") else [bytes(value)]
    return pieces
