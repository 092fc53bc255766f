"""AWS's binary event streams. botocore reads a frame, but has nothing that writes one."""

import struct
import zlib
from base64 import b64encode
from collections.abc import Mapping

CONTENT_TYPE = "application/vnd.amazon.eventstream"
_LENGTH_BYTES = 4  # A frame opens with its own length.
_SHORTEST_BYTES, _LONGEST_BYTES = 16, 32 * 2**20
_STRING = 7  # the type of a header's value


class Cutter:
    """Cuts a stream between frames, wherever its chunks were cut."""

    def __init__(self) -> None:
        self.held = b""  # the start of a frame

    def frames(self, chunk: bytes) -> list[bytes]:
        """Bytes that cannot begin a frame come out as one, which `read_frame` then refuses."""
        data, start, frames = self.held + chunk, 0, []
        while len(data) - start >= _LENGTH_BYTES:
            length = int.from_bytes(data[start : start + _LENGTH_BYTES])
            end = start + length if _SHORTEST_BYTES <= length <= _LONGEST_BYTES else len(data)
            if end > len(data):
                break
            frames.append(data[start:end])
            start = end
        self.held = data[start:]
        return frames


def read_frame(frame: bytes) -> tuple[dict[str, str], bytes]:
    """Its headers and its payload. Raises ValueError if it is damaged."""
    from botocore.eventstream import EventStreamBuffer, ParserError

    buffer = EventStreamBuffer()
    buffer.add_data(frame)
    try:
        message = next(buffer)
    except (ParserError, StopIteration, LookupError, struct.error) as error:
        raise ValueError("not a frame of an event stream") from error
    return message.headers, message.payload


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
