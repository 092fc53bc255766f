"""A stream whose opening event is read before the client gets its headers, so that they can tell what it says."""

from keepwarm.api.reply import ReplyTap
from keepwarm.stage.transport import Response

_MOST_BYTES = 2**20


class Peeked:
    """It gives the same bytes as the response, and any error at the same place among them."""

    def __init__(self, response: Response) -> None:
        self._response, self.status, self.is_stream = response, response.status, True
        self._opening = b""
        self._error: Exception | None = None

    async def peek(self) -> ReplyTap:
        """What the stream has said by the end of `message_start`, or of whatever came in its place."""
        seen = ReplyTap()
        try:
            while not seen.has_begun and len(self._opening) < _MOST_BYTES:
                chunk = await self._response.read_chunk()
                self._opening += chunk
                seen.feed(chunk)
                if self._response.at_end:
                    break
        except Exception as error:
            self._error = error
        return seen

    @property
    def at_end(self) -> bool:
        return not (self._opening or self._error) and self._response.at_end

    async def read(self) -> bytes:
        chunks = []
        while not self.at_end:
            chunks.append(await self.read_chunk())
        return b"".join(chunks)

    async def read_chunk(self) -> bytes:
        if self._opening:
            opening, self._opening = self._opening, b""
            return opening
        if self._error:
            raise self._error
        return b"" if self._response.at_end else await self._response.read_chunk()
