"""Clearing the copies that SQLite leaves when it moves rows between pages, which `secure_delete` misses.

They lie in a b-tree page's unallocated space, between its cell pointers and its cells, which SQLite never reads
(see "B-tree Pages" in SQLite's file format). No statement clears that space but VACUUM, which holds up every writer
while it copies the whole file. Rewriting a table in steps does not: the pages at the edges of each step, and those of
its indexes, are never freed. So in a file too large for VACUUM it is overwritten here, a few pages at a time.
"""

import os
import struct
import threading
from collections.abc import Iterable, Iterator
from io import FileIO
from pathlib import Path

from keepwarm import forks

_HEADER_BYTES = {2: 12, 5: 12, 10: 8, 13: 8}  # by a b-tree page's first byte
# Every other page begins with a page number or is blank. Up to this many pages, none can pass for a b-tree page.
MAX_PAGES = 2**25 - 1
_PAGES_PER_READ = 256
_cells = struct.Struct(">HH").unpack_from  # their number, and where their contents start

# Closing a file drops all of the process's locks on it, SQLite's included. So these stay open while they exist.
_open: dict[tuple[int, int, int], FileIO] = {}
_seeking = threading.Lock()


class Pages:
    """The pages of a database file, numbered from 0. The first holds only the schema, and is left alone."""

    def __init__(self, path: Path, page_bytes: int) -> None:
        self._size, stat = page_bytes, path.stat()
        key = os.getpid(), stat.st_dev, stat.st_ino  # A forked child would share its parent's position in the file.
        with _seeking:
            for deleted in [each for each, file in _open.items() if not os.fstat(file.fileno()).st_nlink]:
                _open.pop(deleted).close()
            self._file = _open.get(key) or _open.setdefault(key, FileIO(path, "r+"))

    def with_strays(self) -> Iterator[int]:
        """It needs no lock, since `clear` looks at each page again."""
        first = 1
        while pages := self._read(first, _PAGES_PER_READ):
            for start in range(0, len(pages) - self._size + 1, self._size):
                if _stray_space(pages, start, self._size):
                    yield first + start // self._size
            first += _PAGES_PER_READ

    def clear(self, numbers: Iterable[int]) -> None:
        """The caller holds the writers' lock, and has moved all of the log into the file."""
        for number in numbers:
            page = self._read(number, 1)
            if len(page) == self._size and (space := _stray_space(page, 0, self._size)):
                with _seeking:
                    self._file.seek(number * self._size + space.start)
                    self._file.write(bytes(len(space)))

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def _read(self, first: int, count: int) -> bytes:
        with forks.held_off(), _seeking:
            self._file.seek(first * self._size)
            return self._file.read(count * self._size)


def _stray_space(pages: bytes, start: int, size: int) -> range | None:
    """The unallocated space of the page at `start`, unless it is blank."""
    if (header := _HEADER_BYTES.get(pages[start])) is None:
        return None
    count, contents = _cells(pages, start + 3)
    space = range(header + 2 * count, contents or 65536)
    is_blank = pages[start + space.start : start + space.stop] == bytes(len(space))
    return None if is_blank or space.stop > size else space
