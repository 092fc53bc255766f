"""The gateway and its store at scale, on Linux: `python -m bench.scale [streams|soak|million|sizing]`.

The upstream is a mock that streams a signed thought and a tool call, so that its own cost stays small.
"""

import asyncio
import os
import random
import resource
import statistics
import sys
import tempfile
import time
import timeit
from collections import Counter
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

import aiohttp
from aiohttp import web

from bench.load.servers import events
from bench.load.traffic import Conversation
from keepwarm.engine import Call, Engine
from keepwarm.lineage.parents import find_parent
from keepwarm.settings import Settings
from keepwarm.stage.read import read
from keepwarm.store import retention
from keepwarm.store.database import open_database
from keepwarm.store.ledger import COLUMNS
from tests.gateway.support import HEADERS, Served
from tests.store.cluster import Cluster
from tests.support.paused import Paused

TURNS = 20


def new_talk(words):
    """20 tools, one of them redefined every tenth turn, and about `words` more words on each turn."""
    return Conversation(20, 7000, round(8.4 * words), change_every=10, thinks=True)


def reply_to(call_id, request_bytes):
    """Three events make the gateway write to the store: the signature, the call and the end."""
    return [*events(call_id, 25, request_bytes, thinks=True)]


def memory_mb(pid):
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def _stat(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def cpu_seconds(pid):
    """With its children, living or not."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return sum(int(ticks) for each in (pid, *children) for ticks in _stat(each)[11:15]) / os.sysconf("SC_CLK_TCK")


@contextmanager
def stores():
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster:
        server = int((cluster.folder / "data" / "postmaster.pid").read_text().split()[0])
        yield [("SQLite", f"{folder}/state.db", None), ("PostgreSQL", cluster.new_store(), server)]


@asynccontextmanager
async def rig(state=None):
    """Streams pause after their first event until `flowing` is set."""
    rig = SimpleNamespace(flowing=asyncio.Event(), actions=Counter())
    rig.flowing.set()

    async def upstream(request):
        while await request.content.readany():
            pass
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        reply = reply_to(request.headers["x-call-id"], request.content.total_bytes)
        for part in (reply[:1], reply[1:3], reply[3:-2], reply[-2:]):
            await response.write(b"".join(part))
            await asyncio.sleep(0.01)
            await rig.flowing.wait()
        return response

    async def send(talk):
        headers = HEADERS | {"x-call-id": talk.call_id()}
        response = await session.post(f"{rig.gateway.url}/v1/messages", data=talk.body(), headers=headers)
        rig.actions[response.headers["keepwarm-action"]] += 1
        return response

    async def converse(words, hang_ups=0.0):
        talk = new_talk(words)
        while talk.turns < TURNS:
            async with await send(talk) as response:
                if random.random() >= hang_ups:
                    await response.read()
                    talk.advance()

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    runner = web.ServerRunner(web.Server(upstream, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
    behind = SimpleNamespace(url=f"http://127.0.0.1:{runner.addresses[0][1]}", emulator=None)
    with tempfile.TemporaryDirectory() as folder, Served(behind, state or f"{folder}/state.db") as rig.gateway:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            rig.send, rig.converse, rig.pid = send, converse, rig.gateway.process.pid
            yield rig
    await runner.cleanup()
    assert not any("Traceback" in line for line in rig.gateway.log)
    assert rig.actions.keys() <= {"new", "unchanged", "marked", "carried"}, rig.actions


async def streams(count=1000):
    async with rig() as running:
        await running.converse(10)
        print(f"idle: {memory_mb(running.pid):.0f} MB")
        for _ in range(5):
            running.flowing.clear()
            held = []
            for _ in range(count):
                (talk := new_talk(30_000)).advance()
                held.append(await running.send(talk))
            print(f"{count} open streams of {len(talk.body()) // 1000} KB requests: {memory_mb(running.pid):.0f} MB")
            running.flowing.set()
            assert all([b"message_stop" in await response.read() for response in held])


async def soak(minutes=10):
    async with rig() as running:
        end = time.monotonic() + 60 * minutes

        async def agent():
            while time.monotonic() < end:
                await running.converse(200, hang_ups=0.05)

        agents = asyncio.gather(*(agent() for _ in range(32)))
        for minute in range(1, minutes + 1):
            await asyncio.sleep(end - 60 * (minutes - minute) - time.monotonic())
            files = len(os.listdir(f"/proc/{running.pid}/fd"))
            print(
                f"minute {minute}: {running.actions.total():,} requests, {memory_mb(running.pid):.0f} MB, {files} files"
            )
        await agents


async def sizing(agents=32):
    with stores() as kinds:
        for name, state, server in kinds:
            async with rig(state) as running:
                await running.converse(10)
                for words in (150, 3000, 12_000):
                    before = [cpu_seconds(pid) for pid in (running.pid, server) if pid]
                    await asyncio.gather(*(running.converse(words) for _ in range(agents)))
                    after = [cpu_seconds(pid) for pid in (running.pid, server) if pid]
                    spent = [f"{(b - a) / agents / TURNS * 1000:.2f}" for a, b in zip(before, after, strict=True)]
                    size = (len(new_talk(0).body()) + (len(new_talk(words).result) + 500) * (TURNS - 1) / 2) / 1000
                    print(f"{name}, {size:.0f} KB on average: {' + server '.join(spent)} ms of CPU per request")


def _run_requests(engine, conversations):
    """Returns each conversation's next request."""
    talks = [new_talk(20) for _ in range(conversations)]
    for talk in talks * TURNS:
        exchange = Paused(engine, Call(talk.body(), HEADERS, "upstream", "anthropic"))
        exchange.answer(200, b"".join(reply_to(talk.call_id(), len(talk.body()))))
        talk.advance()
    return [Call(talk.body(), HEADERS, "upstream", "anthropic") for talk in talks]


def _lookup_microseconds(engine, calls):
    """The median over conversations, each at its best of 20, since a wait for a core is not the store's doing."""

    def best(call):
        intent, now = read(engine, call, call.body), time.time()
        request, owner = intent.inputs.request, intent.owner
        assert find_parent(request, owner, engine.ledger, now).trusted
        return min(timeit.repeat(lambda: find_parent(request, owner, engine.ledger, now), number=1, repeat=20))

    return statistics.median(map(best, calls)) * 1e6


def _bytes(database, postgres):
    if not postgres:
        return database.rows("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size")[0][0]
    tables = "FROM pg_class WHERE relkind = 'r' AND relnamespace = current_schema()::regnamespace"
    return database.rows(f"SELECT SUM(pg_total_relation_size(oid)) {tables}")[0][0]


def _multiply(database, copies):
    """Copies of the first 1,000 requests under other conversation ids and marks."""
    others = ", ".join(COLUMNS[2:])
    for n in range(1, copies + 1):
        with database.transaction() as connection:
            connection.execute(
                f"""INSERT INTO requests (conversation, {others})
                SELECT SUBSTR(conversation, 1, 12) || '{n:04}', {others} FROM requests WHERE id <= 1000 ORDER BY id"""
            )
            connection.execute(
                f"INSERT INTO marks SELECT mark / 2 + {n * 4_000_000_000_000_037}, variant, request + {n * 1000} "
                "FROM marks WHERE request BETWEEN 1 AND 1000"
            )


async def million():
    """Both stores are measured in alternation, so that other load on the machine falls on both."""
    with stores() as small_stores, stores() as large_stores:
        for (name, small, server), (_, large, _) in zip(small_stores, large_stores, strict=True):
            with closing(open_database(small)) as few, closing(open_database(large)) as many:
                pipelines = {"1,000": Engine(Settings(), few), "1,000,000": Engine(Settings(), many)}
                calls = {size: _run_requests(engine, 1000 // TURNS) for size, engine in pipelines.items()}
                _multiply(many, 999)
                rounds = [{s: _lookup_microseconds(p, calls[s]) for s, p in pipelines.items()} for _ in range(3)]
                for size, engine in pipelines.items():
                    database, lookup = engine.ledger.database, statistics.median(each[size] for each in rounds)
                    before = _bytes(database, server)
                    _run_requests(engine, 2000 // TURNS)
                    growth, began = (_bytes(database, server) - before) / 2000, time.perf_counter()
                    retention.expire(database, 0)
                    print(
                        f"{name}, {size} stored ({before / 2**20:.0f} MB): lookup {lookup:.0f} us, {growth:.0f} bytes "
                        f"per further request, retention pass {(time.perf_counter() - began) * 1000:.0f} ms"
                    )
                if not server:
                    began = time.perf_counter()
                    many.scrub()
                    print(f"{name}: scrubbing the large store for `forget` took {time.perf_counter() - began:.1f} s")


def main() -> None:
    sys.stdout.reconfigure(line_buffering=True)
    jobs = {job.__name__: job for job in (streams, sizing, million, soak)}
    for name in sys.argv[1:] or jobs:
        asyncio.run(jobs[name]())


if __name__ == "__main__":
    main()
