"""A clock of the application's own, and `refresh_due`."""

import asyncio
import gc
import threading
import weakref

import anthropic
import httpx2
import pytest

import keepwarm
from keepwarm.emulator import Emulator
from keepwarm.errors import KeepwarmError, SettingsError
from tests.support.world import MARK, OPUS, prose


class Host:
    def __init__(self, folder, kind=anthropic.Anthropic, **settings):
        self.emulator, self.refusals, self.refused = Emulator(), [], 0
        self.middleware = keepwarm.Middleware(state=folder / "state.db", clock=self.now, keep_alive=True, **settings)
        http = httpx2.Client if kind is anthropic.Anthropic else httpx2.AsyncClient
        http_client = http(transport=httpx2.MockTransport(self.answer))
        self.client = kind(
            api_key="x", base_url="https://api.anthropic.com", http_client=http_client, middleware=[self.middleware]
        )

    def now(self):
        return self.emulator.now

    def answer(self, request):
        if self.refusals:
            self.refused += 1
            return httpx2.Response(429, headers=self.refusals.pop(), json={"type": "error", "error": {}})
        reply = self.emulator.handle("POST", request.url.path, dict(request.headers), request.content)
        return httpx2.Response(reply.status, headers=reply.headers, content=reply.body)

    def ask(self, topic="a"):
        messages = [{"role": "user", "content": prose(topic, 3000)}]
        return self.client.messages.create(model=OPUS, max_tokens=9, cache_control=MARK, messages=messages)

    def refresh_after(self, seconds):
        self.emulator.advance(seconds)
        return self.middleware.refresh_due()


def test_refreshes_wait_for_the_call_and_no_thread_is_left(tmp_path):
    before, host = set(threading.enumerate()), Host(tmp_path)
    host.ask()
    assert not [thread for thread in set(threading.enumerate()) - before if "keepwarm" in thread.name]
    assert [host.refresh_after(seconds) for seconds in (200, 80, 0)] == [0, 1, 0]
    host.emulator.advance(280)
    assert host.ask().usage.cache_read_input_tokens


def test_only_instances_with_the_same_clock_share_an_engine(tmp_path):
    one, other = Host(tmp_path), Host(tmp_path)
    one.ask()
    other.emulator.advance(280)
    assert other.middleware.refresh_due() == 0
    one.middleware = keepwarm.Middleware(state=tmp_path / "state.db", clock=one.now, keep_alive=True)
    assert one.refresh_after(280) == 1


def test_retention_does_not_go_by_the_real_clock(tmp_path):
    host = Host(tmp_path, retention_days=1)
    host.ask()
    assert host.now() < 86400 and host.refresh_after(280) == 1
    assert len([*host.middleware._shared.engine.ledger.rows()]) == 2


@pytest.mark.parametrize(("wait", "sent"), [("12", [0, 0, 3]), ("60", [0, 0, 0])])
def test_the_whole_account_respects_retry_after(tmp_path, wait, sent):
    host = Host(tmp_path)
    for topic in "abc":
        host.ask(topic)
    host.refusals = [{"retry-after": wait}]
    assert [host.refresh_after(seconds) for seconds in (272, 10, 5)] == sent
    assert host.refresh_after(50) == 0 and host.refused == 1


def test_an_async_client_is_refreshed_from_a_thread_and_never_deadlocks(tmp_path):
    host = Host(tmp_path, anthropic.AsyncAnthropic)

    async def main():
        await host.ask()
        with pytest.raises(KeepwarmError, match="to_thread"):
            host.refresh_after(280)
        assert await asyncio.to_thread(host.middleware.refresh_due) == 1

    loop = asyncio.new_event_loop()
    loop.run_until_complete(main())
    assert host.refresh_after(280) == 0  # The loop has stopped.
    loop.close()


def test_a_clock_must_be_a_function(tmp_path):
    with pytest.raises(SettingsError, match="clock must be a function"):
        keepwarm.Middleware(state=tmp_path / "state.db", clock=12.5)


def test_keep_alive_holds_the_wire_but_not_the_applications_own_request(tmp_path):
    class Text(str):
        pass

    host, text = Host(tmp_path), Text(prose("a", 3000))
    messages, kept = [{"role": "user", "content": text}], weakref.ref(text)
    host.client.messages.create(model=OPUS, max_tokens=9, cache_control=MARK, messages=messages)
    del text, messages
    gc.collect()
    assert kept() is None and host.refresh_after(280) == 1
