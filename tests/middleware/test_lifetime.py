"""Streams that end early, a store that fails, keep-alive, and what is left behind."""

import asyncio
import gc
import os
import shutil
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import anthropic
import anyio
import httpx2
import pytest

import keepwarm
from keepwarm.errors import KeepwarmError, SettingsError, StoreError
from keepwarm.store.ledger import Ledger
from keepwarm.store.sqlite import SQLite
from tests.emulator.talk import INLINE
from tests.middleware.agent import ADDED, TOOLS, Agent, assert_kept_warm, connect, rows, upstream
from tests.middleware.test_calls import call_async


class Events(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """A stream that arrives event by event, and may break before its last two."""

    def __init__(self, body, breaks):
        self.events, self.breaks, self.closed = [event + b"\n\n" for event in body.split(b"\n\n")[:-1]], breaks, False

    def __iter__(self):
        yield from self.events[:-2]
        if self.breaks:
            raise httpx2.ReadError("cut")
        yield from self.events[-2:]

    async def __aiter__(self):
        for event in self:
            await asyncio.sleep(0)
            yield event

    def close(self):
        self.closed = True

    async def aclose(self):
        self.closed = True


def trickling(emulator, streams, breaks=False):
    def answer(request):
        response = emulator.handle("POST", "/v1/messages", request.headers, request.content)
        if not response.body.startswith(b"event:"):
            return httpx2.Response(response.status, headers=response.headers, content=response.body)
        streams.append(Events(response.body, breaks))
        return httpx2.Response(response.status, headers=response.headers, stream=streams[-1])

    return httpx2.MockTransport(answer)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_what_an_abandoned_stream_showed_can_be_echoed(emulator, ours, state):
    streams = []
    messages = connect(emulator, ours, transport=trickling(emulator, streams)).messages
    agent = Agent().run(messages.create, TOOLS[:1])
    with messages.stream(**agent.ask(ADDED)) as stream:
        next(event for event in stream if event.type == "content_block_stop" and event.index == 1)
        agent.hear(stream.current_message_snapshot.content)
    assert streams[0].closed
    agent.run(messages.create, TOOLS[2:])
    assert_kept_warm(emulator.requests)
    assert [row.status for row in rows(state)] == [200, 499, 200, 200]


def test_a_dropped_stream_may_be_collected_while_the_store_is_held(emulator, ours, state):
    stream = connect(emulator, ours, transport=trickling(emulator, [])).messages.create(
        **Agent().ask(ADDED), stream=True
    )
    next(stream)
    with closing(sqlite3.connect(state, isolation_level=None)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        del stream
        gc.collect()
    eventually(lambda: rows(state)[0].status == 499)


def test_a_broken_stream_is_the_sdks_connection_error(emulator, ours, state):
    messages = connect(emulator, ours, transport=trickling(emulator, [], breaks=True)).messages
    with pytest.raises(anthropic.APIConnectionError):
        list(messages.create(**Agent().ask(ADDED), stream=True))
    assert [row.status for row in rows(state)] == [502]


def test_a_cancelled_task_closes_its_stream(emulator, ours, state):
    streams = []
    messages = connect(emulator, ours, kind=anthropic.AsyncAnthropic, transport=trickling(emulator, streams)).messages

    async def main():
        async with messages.stream(**Agent().ask(ADDED)) as stream:
            async for _ in stream:
                asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert streams[0].closed
    assert [row.status for row in rows(state)] == [499]


@pytest.mark.parametrize("how", ["once", "again and again", "by its scope"])
def test_a_task_cancelled_while_its_request_is_stored(emulator, ours, state, monkeypatch, how):
    create = connect(emulator, ours, kind=anthropic.AsyncAnthropic).messages.create
    storing, go_on, begin = threading.Event(), threading.Event(), Ledger.begin
    monkeypatch.setattr(Ledger, "begin", lambda *arguments: (begin(*arguments), storing.set(), go_on.wait(20)))

    async def main():
        async def ask():
            with scope:
                await create(**Agent().ask(ADDED))

        scope, task = anyio.CancelScope(), asyncio.create_task(ask())
        await asyncio.to_thread(storing.wait)
        scope.cancel() if how == "by its scope" else task.cancel()
        await asyncio.sleep(0.01)
        go_on.set()
        while how == "again and again" and task.cancel():
            await asyncio.sleep(0.0005)
        await asyncio.wait([task])
        assert task.cancelled() or scope.cancelled_caught

    asyncio.run(main())
    assert ([row.status for row in rows(state)], len(emulator.requests)) == ([499], 0)


def test_a_stream_that_is_never_read(emulator, ours, state):
    messages = connect(emulator, ours, kind=anthropic.AsyncAnthropic, transport=trickling(emulator, [])).messages

    async def main():
        await messages.create(**Agent().ask(ADDED), stream=True)

    asyncio.run(main())
    # A worker thread may hold the stream for a moment longer, so one collection can come too early.
    eventually(lambda: (gc.collect(), rows(state)[0].status)[1] == 499)


def test_a_deleted_store_is_made_anew(emulator, tmp_path, caplog):
    state = tmp_path / "folder" / "state.db"
    create = connect(emulator, keepwarm.Middleware(state=state)).messages.create
    Agent().run(create)
    shutil.rmtree(state.parent)
    Agent().run(create)
    gc.collect()
    assert [row.action for row in rows(state)] == ["new", "carried", "carried", "carried"]
    assert "was deleted or replaced" in caplog.text


@pytest.mark.parametrize("way", ["create", "stream"])
def test_the_event_loop_never_touches_the_store(way, ours, monkeypatch):
    emulator = upstream(rejected_betas=(INLINE,))  # so that there is a retry too
    threads, reading = set(), SQLite.reading
    monkeypatch.setattr(SQLite, "reading", lambda self: threads.add(threading.current_thread()) or reading(self))
    messages = connect(emulator, ours, kind=anthropic.AsyncAnthropic, transport=trickling(emulator, [])).messages
    asyncio.run(Agent().run_async(lambda **request: call_async(messages, way, **request), [ADDED] * 2))
    assert threads
    assert threading.current_thread() not in threads


def test_concurrent_conversations_stay_apart(emulator, ours, state):
    create = connect(emulator, ours, kind=anthropic.AsyncAnthropic).messages.create

    async def main():
        await asyncio.gather(*(Agent(extra_body={"n": n}).run_async(create) for n in range(10)))

    asyncio.run(main())
    for n in range(10):
        log = [entry for entry in emulator.requests if entry.body["n"] == n]
        assert [[*entry.offered.values()] for entry in log] == TOOLS
        assert log[3].usage.read == log[2].usage.cached
    assert len({row.conversation for row in rows(state)}) == 10


@contextmanager
def broken(state):
    with closing(sqlite3.connect(state, isolation_level=None)) as connection:
        connection.execute("ALTER TABLE marks RENAME TO gone")
        yield
        connection.execute("ALTER TABLE gone RENAME TO marks")


def test_without_the_store_a_request_passes_unless_its_thinking_needs_the_state(emulator, ours, state):
    messages = connect(emulator, ours, max_retries=0).messages
    agent = Agent().run(messages.create, TOOLS[:2])
    with broken(state):
        assert messages.with_raw_response.create(**Agent().ask(ADDED)).headers["keepwarm-action"] == "passed"
        assert emulator.requests.pop().body["tools"][:-1] == ADDED  # The last is the placeholder.
        with pytest.raises(anthropic.APIStatusError, match="store is unavailable") as caught:
            agent.run(messages.create, TOOLS[2:])
        assert emulator.requests.pop().status == 400
    assert (caught.value.status_code, caught.value.response.headers["x-should-retry"]) == (503, "true")
    agent.run(messages.create, TOOLS[2:])
    assert_kept_warm(emulator.requests)


def test_bad_settings_and_a_bad_store_fail_at_once(state):
    with pytest.raises(SettingsError, match="Did you mean 'instructions'"):
        keepwarm.Middleware(instruction="off")
    state.write_text("This is no database. " * 100)
    with pytest.raises(StoreError, match=state.name):
        keepwarm.Middleware(state=state)


def refresh(middleware, emulator):
    """Moves both clocks to just before the entry expires."""
    engine = middleware._shared.engine
    emulator.advance(280)
    engine.clock = lambda: time.time() + emulator.now
    return engine.keep_alive


@pytest.mark.parametrize("kind", [anthropic.Anthropic, anthropic.AsyncAnthropic])
def test_keep_alive_refreshes_the_wire_of_a_streamed_conversation(kind, emulator, state):
    ours = keepwarm.Middleware(state=state, keep_alive=True)
    messages, agent = connect(emulator, ours, kind=kind).messages, Agent()

    def idle():
        refresh(ours, emulator).refresh_due()
        eventually(lambda: any(row.kind == "refresh" and row.status for row in rows(state)))

    async def main():
        await agent.run_async(lambda **request: call_async(messages, "stream", **request), TOOLS[:2])
        await asyncio.to_thread(idle)

    if kind is anthropic.Anthropic:
        agent.run(lambda **request: messages.stream(**request).__enter__().get_final_message(), TOOLS[:2])
        idle()
    else:
        asyncio.run(main())
    ours.close()
    last, refreshed = emulator.requests[1:]
    assert (refreshed.body["max_tokens"], refreshed.usage.written) == (0, 0)
    assert refreshed.usage.read == last.usage.cached
    assert rows(state)[-1].cost_usd > 0


def test_a_closed_middleware_spends_nothing_though_another_shares_its_settings(emulator, state):
    ours, other = (keepwarm.Middleware(state=state, keep_alive=True) for _ in range(2))
    messages = connect(emulator, ours).messages
    Agent().run(messages.create, TOOLS[:1])
    ours.close()
    refresh(other, emulator).refresh_due()
    with pytest.raises(KeepwarmError, match="closed"):
        Agent().run(messages.create)
    assert len(emulator.requests) == 1
    other.close()


def test_a_finished_stream_does_not_keep_a_closed_middleware_at_work(emulator, state):
    before, ours = set(threading.enumerate()), keepwarm.Middleware(state=state)
    stream = connect(emulator, ours).messages.create(**Agent().ask(ADDED), stream=True)
    list(stream)
    (housekeeper,) = (thread for thread in set(threading.enumerate()) - before if thread.name == "keepwarm-store")
    ours.close()
    housekeeper.join(10)
    assert not housekeeper.is_alive()


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="open files are read from /proc")
def test_an_instance_per_request_shares_one_thread_and_leaves_nothing_behind(emulator, state):
    def open_files():
        return [path for path in Path("/proc/self/fd").iterdir() if str(state) in os.path.realpath(path)]

    before, agent, turns, clients = set(threading.enumerate()), Agent(), TOOLS * 5, []
    for tools in turns:
        clients.append(connect(emulator, keepwarm.Middleware(state=state)))
        agent.run(clients[-1].messages.create, [tools])
    assert_kept_warm(emulator.requests, turns)
    assert [thread.name for thread in set(threading.enumerate()) - before].count("keepwarm-store") == 1
    assert 0 < len(open_files()) <= 6
    clients.clear()

    def all_gone():
        gc.collect()  # the SDK's clients are cyclic
        return not (set(threading.enumerate()) - before or open_files())

    eventually(all_gone)
    assert [path.name for path in state.parent.iterdir()] == [state.name]


def test_a_process_without_a_home(emulator, state, monkeypatch):
    for name in ("HOME", "XDG_DATA_HOME", "KEEPWARM_STATE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    keepwarm.Middleware(state=state).close()
    assert rows(state) == []
    with pytest.raises(StoreError, match="no home folder"):
        keepwarm.Middleware()
