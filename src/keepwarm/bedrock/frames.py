"""AWS's binary event streams. botocore reads a frame's headers, but has nothing that writes one."""

import struct
import zlib
from base64 import b64encode
from collections.abc import Mapping
from functools import lru_cache

CONTENT_TYPE = "application/vnd.amazon.eventstream"
_LENGTH_BYTES = 4  # A frame opens with its own length, that of its headers, and a checksum.
_PRELUDE_BYTES, _CHECKSUM_BYTES = 12, 4
_SHORTEST_BYTES, _LONGEST_BYTES = 16, 32 * 2**20
_STRING = 7  # the type of a header's value
_length_at = struct.Struct(">I").unpack_from


class Framing:
    """Gives a stream in whole frames, wherever its chunks end."""

    def __init__(self) -> None:
        self.held = b""  # the start of a frame

    def frames(self, chunk: bytes) -> list[bytes]:
        """Bytes that cannot begin a frame come out as one, which `read_frame` then refuses."""
        data, start, frames = self.held + chunk, 0, []
        size = len(data)
        while size - start >= _LENGTH_BYTES:
            (length,) = _length_at(data, start)
            end = start + length if _SHORTEST_BYTES <= length <= _LONGEST_BYTES else size
            if end > size:
                break
            frames.append(data[start:end])
            start = end
        self.held = data[start:]
        return frames


def read_frame(frame: bytes) -> tuple[Mapping[str, str], bytes]:
    """Its headers and its payload. Raises ValueError if it is damaged. The checksums are left to the client."""
    end_of_headers = _PRELUDE_BYTES + int.from_bytes(frame[_LENGTH_BYTES : 2 * _LENGTH_BYTES])
    return _read_headers(frame[_PRELUDE_BYTES:end_of_headers]), frame[end_of_headers:-_CHECKSUM_BYTES]


@lru_cache(64)
def _read_headers(source: bytes) -> Mapping[str, str]:
    """All frames of a kind have the same headers, and parsing them takes longer than all the rest."""
    from botocore.eventstream import EventStreamHeaderParser, ParserError

    try:
        return dict(EventStreamHeaderParser().parse(source))
    except (ParserError, LookupError, struct.error) as error:
        raise ValueError("not a frame of an event stream") from error


def event_frame(name: str, payload: bytes) -> bytes:
    return _frame({":event-type": name, ":content-type": "application/json", ":message-type": "event"}, payload)


def chunk_frame(event: bytes) -> bytes:
    """How InvokeModel wraps one event of the Messages API."""
    return event_frame("chunk", b'{"bytes":"%b"}' % b64encode(event))


def exception_frame(name: str, payload: bytes) -> bytes:
    """A stream spells an exception's name with a small first letter."""
    name = name[0].lower() + name[1:]
    return _frame({":exception-type": name, ":content-type": "application/json", ":message-type": "exception"}, payload)


def _frame(fields: Mapping[str, str], payload: bytes) -> bytes:
    """Two lengths, the headers and the payload, with a checksum after the lengths and another at the end."""
    headers = b"".join(
        bytes([len(name)]) + name.encode() + struct.pack(">BH", _STRING, len(value)) + value.encode()
        for name, value in fields.items()
    )
    prelude = struct.pack(">II", _SHORTEST_BYTES + len(headers) + len(payload), len(headers))
    message = prelude + struct.pack(">I", zlib.crc32(prelude)) + headers + payload
    return message + struct.pack(">I", zlib.crc32(message))
