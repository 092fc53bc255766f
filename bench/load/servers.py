"""The two baselines: a mock upstream, and a bare proxy that splits, hashes and splices."""

import asyncio
import sys

import aiohttp
import msgspec
import uvloop
from aiohttp import web
from xxhash import xxh3_128_digest

from keepwarm.gateway.server import tune_process

USAGE = {"input_tokens": 3, "cache_creation_input_tokens": 500, "output_tokens": 1}


def event(kind, **fields):
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), msgspec.json.encode({"type": kind, **fields}))


def events(call_id, count, request_bytes, thinks=False):
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-opus-5", "content": []}
    read = min(request_bytes // 4, 500_000)  # 4 MB fits the context window only if much of it is images
    yield event("message_start", message=message | {"usage": USAGE | {"cache_read_input_tokens": read}})
    if thinks:
        thought = {"type": "thinking", "thinking": "", "signature": call_id}
        yield event("content_block_start", index=0, content_block=thought)
        yield event("content_block_stop", index=0)
    text, call = (1, 2) if thinks else (0, 1)
    yield event("content_block_start", index=text, content_block={"type": "text", "text": ""})
    yield from [event("content_block_delta", index=text, delta={"type": "text_delta", "text": "some words "})] * (
        count - 8
    )
    yield event("content_block_stop", index=text)
    yield event(
        "content_block_start", index=call, content_block={"type": "tool_use", "id": call_id, "name": "t0", "input": {}}
    )
    yield event("content_block_delta", index=call, delta={"type": "input_json_delta", "partial_json": "{}"})
    yield event("content_block_stop", index=call)
    yield event("message_delta", delta={"stop_reason": "tool_use"}, usage={"output_tokens": count})
    yield event("message_stop")


async def upstream(request):
    """The caller chooses the reply's tool-use id and length, so that it need not parse the reply."""
    while await request.content.readany():
        pass
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    call_id, count = request.headers.get("x-call-id", "toolu_0"), int(request.headers.get("x-events", 25))
    for data in events(call_id, count, request.content.total_bytes):
        await response.write(data)
    await response.write_eof()
    return response


def bare_proxy(target):
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), auto_decompress=False)
    split = msgspec.json.Decoder(dict[str, list[msgspec.Raw] | dict[str, msgspec.Raw] | str | int | bool]).decode

    async def handle(request):
        fields = split(b"".join([chunk async for chunk in request.content.iter_any()]))
        for part in ("tools", "system", "messages"):
            [xxh3_128_digest(raw) for raw in fields[part]]
        headers = {k: v for k, v in request.headers.items() if k.lower() not in ("host", "content-length")}
        async with session.post(target + request.path, data=msgspec.json.encode(fields), headers=headers) as reply:
            response = web.StreamResponse(status=reply.status, headers={"content-type": reply.headers["content-type"]})
            await response.prepare(request)
            async for chunk in reply.content.iter_any():
                await response.write(chunk)
            await response.write_eof()
            return response

    return handle


async def serve(role, port, target=None):
    runner = web.ServerRunner(web.Server(upstream if role == "upstream" else bare_proxy(target), access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", int(port), backlog=1024).start()
    tune_process()
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
