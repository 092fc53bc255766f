"""Finding the files, telling their format, and splitting each into JSON records."""

import csv
import gzip
import json
import os
import re
import zlib
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from io import TextIOWrapper
from itertools import chain, islice, tee
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Raw

from keepwarm.analysis.explain.values import BAD_JSON, repaired
from keepwarm.api.codec import decode, encode, fields_of, items_of
from keepwarm.errors import KeepwarmError

Format = Literal[
    "Claude Code", "pi", "opencode", "requests", "ledger", "Gemini CLI", "Codex", "opencode run", "empty", "unknown"
]
DAMAGED = b"?"  # No reader takes this record, so it is counted as damage.
# A name of six digits is one that CloudWatch gives to an export.
_LOG_NAME = re.compile(r"(\.(jsonl|ndjson|(?<!\.meta\.)json|har|jsonl\.record|ya?ml)(\.gz)?|^\d{6}\.gz|^opencode\.db)$")
_TRANSCRIPT_KEYS = {"sessionId", "uuid", "parentUuid", "leafUuid", "messageId", "message"}
_REQUEST_KEYS = {"request", "body", "messages", "modelId", "@message"}
_RECORDS_TO_SNIFF = 200
_CASSETTE = re.compile(rb'^(?:\{\s*(?:"version": *1,\s*)?"|)(?:http_)?interactions"?:', re.MULTILINE)
# HAR files and CloudWatch's exports have their records under these keys.
_WRAPPERS = ("log", "entries", "events", "logEvents", "results")
_OPENS_A_WRAPPER = re.compile(rb'"(?:log|events|messageType|results|info)"\s*:')
_TIME_IN_FRONT = re.compile(rb"^\d{4}-\d\d-\d\dT\S+ (?=\{)")
_OPENCODE_MESSAGES = (
    "SELECT CAST(json_set(data, '$.id', id, '$.sessionID', session_id) AS BLOB) FROM message ORDER BY time_created, id"
)
_SQLITE = b"SQLite format 3\0"
_GZIP = b"\x1f\x8b"
_BOM = b"\xef\xbb\xbf"
_split_documents = msgspec.json.Decoder(Raw).decode_lines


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
    logs = (path for path in names if _LOG_NAME.search(path.name.lower()) and path.is_file())
    return sorted(logs, key=lambda path: path.parts)


def format_of(path: Path) -> Format:
    result: Format = "empty"
    for record in islice(filter(bytes.strip, records(path)), _RECORDS_TO_SNIFF):
        result = "unknown"
        with suppress(*BAD_JSON):
            if known := _format_of_record(decode(repaired(record))):
                return known
    with path.open("rb") as file:
        return "ledger" if file.read(len(_SQLITE)) == _SQLITE else result


def _format_of_record(record: Any) -> Format | None:
    match record:
        case {"sessionId": _, "projectHash": _}:
            return "Gemini CLI"
        case {"type": "session_meta", "payload": _}:
            return "Codex"
        case {"type": "session", "cwd": _} | {"type": "message", "message": {"role": _}}:
            return "pi"
        case {"sessionID": _, "role": _} | {"info": {"sessionID": _, "role": _}}:
            return "opencode"
        case {"sessionID": _, "part": _}:
            return "opencode run"
        case {"type": _} if record.keys() & _TRANSCRIPT_KEYS:
            return "Claude Code"
        case {"timestamp": _, "message": str(event)} if '"modelId"' in event:
            return "requests"
        case [{"field": _, "value": _}, *_]:
            return "requests"
    return "requests" if isinstance(record, dict) and record.keys() & _REQUEST_KEYS else None


def records(path: Path) -> Iterable[bytes]:
    """The lines of JSON Lines, blank ones too; or the items of anything else that holds a list."""
    ahead, lines = tee(_lines(path))
    opening = [*islice(filter(bytes.strip, ahead), 4)]
    first = opening[0].strip() if opening else b""
    if first.startswith(_SQLITE):
        return _opencode_messages(path)
    if _CASSETTE.search(b"".join(line[:200] for line in opening)):
        return _interactions(b"".join(lines))
    if _TIME_IN_FRONT.match(first):
        return (_TIME_IN_FRONT.sub(b"", line) for line in lines)
    if b"@message" in first[:200].replace(b'"', b"").split(b","):
        csv.field_size_limit(2**30)
        return map(encode, csv.DictReader(line.decode(errors="replace") for line in lines))
    spans_lines = not first.endswith(b"}")
    opens_document = first.startswith(b"{") and (spans_lines or _OPENS_A_WRAPPER.search(first[:200]))
    if opens_document or first.startswith(b"["):
        with suppress(*BAD_JSON):  # Otherwise it is JSON Lines whose first line is damaged.
            documents = _split_documents(repaired(b"".join(_lines(path))))
            return [bytes(item) for document in documents for item in _items(document)]
    return lines


def _items(document: Raw) -> list[Raw]:
    if memoryview(document)[0] == ord("["):
        return items_of(document)
    fields = fields_of(document)
    if fields.keys() >= {"info", "messages"}:  # This is what `opencode export` prints.
        return items_of(fields["messages"])
    wrapped = [fields[key] for key in _WRAPPERS if key in fields]
    is_a_record = fields.keys() & {"type", *_REQUEST_KEYS}
    return _items(wrapped[0]) if wrapped and not is_a_record else [document]


def _interactions(cassette: bytes) -> list[bytes]:
    """Of a VCR cassette, from Python or Ruby. JSON is YAML too, so this reads either."""
    import yaml  # It is slow to import.

    def as_ruby_writes_it(loader: Any, node: Any) -> dict[str, str]:
        return {"base64_string": b64encode(loader.construct_yaml_binary(node)).decode()}

    loader: Any = type("CassetteLoader", (getattr(yaml, "CSafeLoader", yaml.SafeLoader),), {})
    loader.add_constructor("tag:yaml.org,2002:binary", as_ruby_writes_it)
    try:
        read = yaml.load(cassette, loader)
        return [*map(encode, read.get("interactions") or read.get("http_interactions") or ())]
    except (yaml.YAMLError, AttributeError, TypeError, *BAD_JSON):
        return [DAMAGED]


def _opencode_messages(database: Path) -> Iterator[bytes]:
    """There are none in any other database."""
    import sqlite3  # It is slow to import.

    read_only = f"{database.resolve().as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(read_only, uri=True)) as connection:
        yield from (message for (message,) in connection.execute(_OPENCODE_MESSAGES))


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
            yield [DAMAGED]  # The archive is cut off or broken here.
