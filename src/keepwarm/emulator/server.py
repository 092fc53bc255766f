"""The emulator on a loopback port."""

import asyncio
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Protocol

from aiohttp import web

from keepwarm.api.limits import MAX_BATCH_BYTES
from keepwarm.connection import LOOPBACK, listen_on_loopback
from keepwarm.emulator.call import ApiError
from keepwarm.emulator.wire import Response, error_response

_MOST_AT_ONCE = 1024  # a request that had to queue would read what the ones before it wrote


class Api(Protocol):
    def handle(
        self, method: str, path: str, headers: Mapping[str, str], body: bytes, *, decompressed: bool = False
    ) -> Response: ...


async def _answer(emulator: Api, request: web.Request) -> Response:
    try:
        body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        return error_response(ApiError("Request exceeds the maximum allowed number of bytes.", status=413))
    except web.RequestPayloadError as error:
        return error_response(ApiError(f"The request body cannot be read: {error}"))
    headers = {name: ",".join(request.headers.getall(name)) for name in request.headers}
    # In a thread, so that a responder which waits holds up only its own request.
    return await asyncio.to_thread(emulator.handle, request.method, request.raw_path, headers, body, decompressed=True)


def _application(emulator: Api) -> web.Application:
    async def handler(request: web.Request) -> web.StreamResponse:
        answer = await _answer(emulator, request)
        if len(answer.chunks) == 1:
            return web.Response(status=answer.status, headers=answer.headers, body=answer.body)
        stream = web.StreamResponse(status=answer.status, headers=answer.headers)
        with suppress(ConnectionError):
            await stream.prepare(request)
            if answer.pause_seconds:
                await asyncio.sleep(answer.pause_seconds)
            for chunk in answer.chunks:
                await stream.write(chunk)
        return stream

    application = web.Application(client_max_size=MAX_BATCH_BYTES)
    application.router.add_route("*", "/{path:.*}", handler)
    return application


@contextmanager
def serving(emulator: Api, port: int) -> Iterator[str]:
    listener = listen_on_loopback(port)
    loop = asyncio.new_event_loop()
    stopping = asyncio.Event()

    async def run() -> None:
        loop.set_default_executor(ThreadPoolExecutor(_MOST_AT_ONCE))
        runner = web.AppRunner(_application(emulator), access_log=None, shutdown_timeout=1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_MOST_AT_ONCE).start()
        await stopping.wait()
        await runner.cleanup()

    def work() -> None:
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(run())

    thread = threading.Thread(target=work, name="keepwarm-emulator", daemon=True)
    thread.start()
    try:
        yield f"http://{LOOPBACK}:{listener.getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(stopping.set)
        thread.join()
