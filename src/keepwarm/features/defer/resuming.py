"""A response that goes on by itself where keepwarm's tool search paused the turn."""

from keepwarm.api.errors import error_body
from keepwarm.features.defer.paused_turns import Joiner, error_event
from keepwarm.stage.call import Refusal
from keepwarm.stage.transport import Response, Transport
from keepwarm.stage.values import Wire

MAX_RESUMPTIONS = 10
_GAVE_UP = f"the turn was still searching for tools after {MAX_RESUMPTIONS} pauses. Try again."


class Resuming:
    """The client, the tap and the ledger all see one reply."""

    def __init__(self, first: Response, wire: Wire, transport: Transport) -> None:
        self._part, self._wire, self._transport = first, wire, transport
        self._joiner = Joiner()
        self._resumptions = 0
        self.status, self.is_stream, self.at_end = first.status, first.is_stream, False
        self.unfinished: bytes | None = None  # what a whole reply had said when its resumption failed

    async def read(self) -> bytes:
        body = self._joiner.whole(await self._part.read())
        while self._joiner.is_paused:
            self.unfinished = body
            await self._resume()
            self.status = self._part.status
            if self.status >= 300:
                return await self._part.read()
            body = self._joiner.whole(await self._part.read())
        self.unfinished = None
        return body

    async def read_chunk(self) -> bytes:
        if self._joiner.is_paused and self._part.at_end and (error := await self._resume_the_stream()):
            self.at_end = True
            return self._joiner.bill_so_far() + error_event(error)
        chunk, is_last = await self._part.read_chunk(), self._part.at_end
        chunk = self._joiner.chunk(chunk, is_last)
        self.at_end = is_last and not self._joiner.is_paused
        return chunk

    async def _resume_the_stream(self) -> bytes | None:
        """The error, if it cannot go on. The client already has a status."""
        try:
            await self._resume()
            if self._part.status < 300:
                return None
            return await self._part.read() or error_body(self._part.status, "keepwarm: the turn could not be resumed.")
        except Refusal as refusal:
            return refusal.body

    async def _resume(self) -> None:
        self._resumptions += 1
        if self._resumptions > MAX_RESUMPTIONS:
            raise Refusal(502, _GAVE_UP)
        self._part = await self._transport.send(self._wire._replace(pieces=self._joiner.resumption(self._wire.body)))
