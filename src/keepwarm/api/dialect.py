"""A format other than Messages that a request may be in. It is read as Messages, and stays as it is on the wire."""

from collections.abc import Callable
from typing import Any, Protocol

from msgspec import Raw

from keepwarm.api.messages import Message

Fields = dict[str, Any]  # the top level of a body; the items of its lists and objects are Raw
Remember = Callable[[str, bytes, Callable[[], Any]], Any]  # does the work, unless it was done for this part and source


class Dialect(Protocol):
    """How it is read. It must also be a `writing.Writer` and a `tool_edits.ToolReplacer`.

    Its history must be a list called `messages`, with one item for each message.
    """

    def read_fields(self, native: Fields, remember: Remember) -> Fields:
        """The fields of the Messages format, but with `messages` as it came."""

    def read_message(self, source: Raw) -> Message: ...

    def as_messages(self, body: bytes) -> bytes:
        """A whole body in the Messages format, for a recording."""
