"""Keep-alive when many conversations go idle in the same second: `python -m bench.crowd`.

Each has a prompt of its own, cut from this project's source so that it compresses as code does. The upstream takes
2 seconds to answer a refresh, and bills it when it answers. Once all are idle the clock runs at 4 times real speed,
which makes keepwarm's own work look that much slower, and `refresh_due` is called every second.
"""

import argparse
import random
import resource
import tempfile
import threading
import time
from pathlib import Path

import anthropic
import httpx2
import msgspec

import keepwarm
from bench.idle import MODEL, START, Upstream, prices_at

SPEED = 4


class SlowUpstream(Upstream):
    def __init__(self, latency: float) -> None:
        super().__init__(prices_at(0.05))
        self.latency, self.idle_since, self.lock = latency, None, threading.Lock()
        self.in_time = self.late = 0

    def clock(self) -> float:
        return START + (SPEED * (time.monotonic() - self.idle_since) if self.idle_since else 0)

    def handle(self, request: httpx2.Request) -> httpx2.Response:
        time.sleep(self.latency / SPEED if self.idle_since else 0)
        with self.lock:
            self.now = self.clock()
            reply = self.answer(msgspec.json.decode(request.content))
            if self.idle_since:
                self.late += bool(reply["usage"]["cache_creation_input_tokens"])
                self.in_time += not reply["usage"]["cache_creation_input_tokens"]
        return httpx2.Response(200, json=reply)


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=5000)
    parser.add_argument("--kilobytes", type=int, default=100)
    parser.add_argument("--latency", type=float, default=2)
    options = parser.parse_args()
    source = "".join(path.read_text(encoding="utf-8") for path in Path(keepwarm.__file__).parent.rglob("*.py"))
    upstream, size = SlowUpstream(options.latency), options.kilobytes * 1000
    with tempfile.TemporaryDirectory() as folder:
        middleware = keepwarm.Middleware(state=Path(folder) / "state.db", keep_alive=True, clock=upstream.clock)
        http = httpx2.Client(transport=httpx2.MockTransport(upstream.handle))
        client = anthropic.Anthropic(
            api_key="dummy", base_url="https://api.anthropic.com", http_client=http, middleware=[middleware]
        )
        before = peak_mb()
        for number in range(options.conversations):
            start = random.randrange(len(source) - size)
            text = {"type": "text", "text": f"{number} {source[start : start + size]}"}
            body = {"model": MODEL, "max_tokens": 9, "system": [{"type": "text", "text": "Review this."}]}
            body["messages"] = [{"role": "user", "content": [text | {"cache_control": {"type": "ephemeral"}}]}]
            client.post("/v1/messages", cast_to=object, body=body)
        upstream.idle_since = time.monotonic()
        while upstream.clock() < START + 305:
            middleware.refresh_due()
            time.sleep(1 / SPEED)
        middleware.close()
    print(f"{options.conversations:,} conversations of {options.kilobytes} KB, and {options.latency:g} s for a refresh")
    print(f"  {upstream.in_time:,} refreshed in time, {upstream.late:,} late; peak memory +{peak_mb() - before:.0f} MB")


if __name__ == "__main__":
    main()
