"""Finding the files, and splitting each into JSON records."""

import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from io import TextIOWrapper
from itertools import chain, islice
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from keepwarm.api.codec import fields_of, hide_surrogates, items_of
from keepwarm.errors import KeepwarmError

Format = Literal["transcript", "requests", "ledger", "empty", "unknown"]
BAD_JSON = (ValueError, RecursionError)  # what msgspec raises, bad UTF-8 included
_SUFFIXES = (".jsonl", ".ndjson", ".json", ".har", ".jsonl.record", ".yaml", ".yml")
_TRANSCRIPT_KEYS = {"sessionId", "uuid", "parentUuid", "leafUuid", "messageId", "message"}
_REQUEST_KEYS = {"request", "body", "messages", "modelId"}
_RECORDS_TO_SNIFF = 200
_SURROGATE = re.compile(rb"\\u[dD][89a-fA-F]")
_CASSETTE = re.compile(rb'^(?:\{\s*(?:"version": *1,\s*)?"|)(?:http_)?interactions"?:', re.MULTILINE)
_GZIP = b"\x1f\x8b"
_BOM = b"\xef\xbb\xbf"
_split_documents = msgspec.json.Decoder(Raw).decode_lines


class _Entries(Struct):
    entries: list[Raw]


class _Har(Struct):
    log: _Entries


def find_files(paths: Sequence[Path]) -> dict[Path, bool]:
    """Each file once, and whether it was named rather than found in a folder."""
    found: dict[str, tuple[Path, bool]] = {}
    for path in paths:
        if not path.exists():
            raise KeepwarmError(f"There is no file or folder at {path}.")
        for file in _walk(path) if path.is_dir() else [path]:
            found.setdefault(os.path.realpath(file), (file, file is path))
    return dict(found.values())


def _walk(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise error

    names = (Path(root, name) for root, _, files in os.walk(folder, onerror=refuse) for name in files)
    return sorted(path for path in names if _may_be_a_log(path.name.lower()) and path.is_file())


def _may_be_a_log(name: str) -> bool:
    return name.removesuffix(".gz").endswith(_SUFFIXES) and not name.endswith(".meta.json")


def format_of(path: Path) -> Format:
    with path.open("rb") as file:
        if file.read(16) == b"SQLite format 3\0":
            return "ledger"
    result: Format = "empty"
    for record in islice(filter(bytes.strip, records(path)), _RECORDS_TO_SNIFF):
        try:
            keys = fields_of(repaired(record)).keys()
        except BAD_JSON:
            keys = {}.keys()
        if "type" in keys and keys & _TRANSCRIPT_KEYS:
            return "transcript"
        if keys & _REQUEST_KEYS:
            return "requests"
        result = "unknown"
    return result


def records(path: Path) -> Iterator[bytes]:
    """The lines of JSON Lines, blank ones too; or the items of a cassette, a HAR file, an array or indented JSON."""
    opening = [*islice(filter(bytes.strip, _lines(path)), 4)]
    if _CASSETTE.search(b"".join(line[:200] for line in opening)):
        from keepwarm.analysis.explain.cassettes import cassette_records  # YAML is slow to import.

        return cassette_records(b"".join(_lines(path)))
    first = opening[0].strip() if opening else b""
    spans_lines, may_be_har = not first.endswith(b"}"), b'"log"' in first[:200]
    opens_document = first.startswith(b"{") and (spans_lines or may_be_har)
    if opens_document or first.startswith(b"["):
        try:
            documents = _split_documents(repaired(b"".join(_lines(path))))
            return iter([bytes(item) for document in documents for item in _items(document)])
        except BAD_JSON:
            pass  # It is JSON Lines whose first line is damaged.
    return _lines(path)


def _items(document: Raw) -> list[Raw]:
    if memoryview(document)[0] == ord("["):
        return items_of(document)
    try:
        return msgspec.json.decode(document, type=_Har).log.entries
    except msgspec.ValidationError:
        return [document]


def _lines(path: Path) -> Iterator[bytes]:
    return chain.from_iterable(_runs_of_lines(path))


def _runs_of_lines(path: Path) -> Iterator[Iterable[bytes]]:
    with open(path, "rb", buffering=2**17) as stored:
        is_packed = stored.read(2) == _GZIP
        stored.seek(0)
        file = gzip.GzipFile(fileobj=stored) if is_packed else stored
        try:
            encoding = json.detect_encoding(file.read(4))
            file.seek(len(_BOM) if encoding == "utf-8-sig" else 0)
            if encoding.startswith("utf-8") and not is_packed:
                yield file
            else:
                with TextIOWrapper(file, encoding.removesuffix("-sig"), errors="replace") as text:
                    yield from ([line.encode()] for line in text)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            yield [b"?"]  # The archive is cut off or broken here, which counts as a damaged line.


def repaired(record: bytes) -> bytes:
    """Without what a strict parser refuses: a byte-order mark left by `cat`, bad UTF-8, half a surrogate pair."""
    record = record if record.isascii() else record.decode("utf-8-sig", "replace").encode()
    return hide_surrogates(record) if _SURROGATE.search(record) else record
