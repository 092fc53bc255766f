"""Drills that the tests run small and `python -m bench.faults` runs at full size."""

import http.client
import random
import re
import secrets
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from keepwarm.api.system import BOUNDARY
from keepwarm.emulator import Reply
from tests.gateway.support import echo_of
from tests.store.support import dump
from tests.support.world import Agent, prose, tool

THOUGHT, CALL = {"type": "thinking", "thinking": "Hm."}, {"type": "tool_use", "name": "t0", "input": {"x": "1"}}
FULL_REPLY = [THOUGHT, {"type": "text", "text": "Let me look."}, CALL]
SYSTEM = prose("system", 700)


def read_stream(response):
    """What arrived, and whether that was all of it."""
    data = b""
    try:
        while chunk := response.read1():
            data += chunk
    except (OSError, http.client.HTTPException):
        return data, False
    return data, b"message_stop" in data


def echo(agent, blocks):
    agent.take(SimpleNamespace(reply={"content": blocks, "stop_reason": None}))


def _slowly(handler):
    response = handler.emulated()
    if response.status != 200:
        return handler.reply(response.body, response.status)
    handler.begin_stream()
    for chunk in [*response.chunks, b""]:
        handler.chunk(chunk)
        time.sleep(0.002)
    return None


def kill_at_random(gateway, upstream, kills, agents=3):
    """Agents stream and change their tools while the gateway is killed. Returns counts of what happened."""
    upstream.default, upstream.emulator.responder = _slowly, lambda _: Reply(FULL_REPLY)
    events, alive, done = [], threading.Event(), threading.Event()

    def converse(chance):
        # A retry with other tools branches from an answered reply, which only a named user may do.
        user = {"user_id": str(chance.getrandbits(40))}
        agent, cached, conversation = Agent(None, system=SYSTEM, stream=True, metadata=user), 0, None
        while agent.turns < 8 and alive.wait() and not (done.is_set() and agent.turns > 1):
            if chance.random() < 0.5:
                agent.tools[3:] = [*agent.tools[3:][-1:], tool(f"n{chance.getrandbits(40)}")]
            try:
                response = gateway.open(agent.request())
            except (OSError, http.client.HTTPException):
                events.append("lost before the reply")
                time.sleep(0.01)
                continue
            with response:
                data, whole = read_stream(response)
            headers = response.headers
            assert response.status == 200, data
            assert headers["keepwarm-action"] in (("carried", "unchanged", "marked") if agent.turns else ("new",)), (
                headers.items()
            )
            assert "keepwarm-recovery" not in headers
            assert conversation in (None, headers["keepwarm-conversation"])
            usage = [int(n) for n in re.findall(rb'"cache_(?:read|creation)_input_tokens":(\d+)', data)[:2]]
            assert not usage or int(re.search(rb'"cache_read_input_tokens":(\d+)', data)[1]) >= cached
            blocks = echo_of(data) if whole or chance.random() < 0.7 else []
            events.append("whole" if whole else "cut and echoed" if blocks else "cut and retried")
            if blocks:
                cached, conversation = sum(usage), headers["keepwarm-conversation"]
                echo(agent, blocks)

    def work(seed):
        chance = random.Random(seed)
        while not done.is_set():
            converse(chance)

    chance = random.Random(0)
    with ThreadPoolExecutor(agents) as pool:
        workers = [pool.submit(work, seed) for seed in range(agents)]
        try:
            for _ in range(kills):
                alive.set()
                time.sleep(chance.uniform(0.02, 0.35))
                alive.clear()
                gateway.kill()
                gateway.start()
            alive.set()
            time.sleep(0.3)
        finally:
            done.set()
            alive.set()
        for worker in workers:
            worker.result()
    return Counter(events)


def interleave(replicas, database, conversations, owners, log):
    """All open with the same words and tools, and each request goes to the next replica. Returns how many ran."""
    system = f"{SYSTEM}\n\n{BOUNDARY}\n\nNo notes yet."
    agents = [Agent(None, system=system, key=f"sk-secret-{n % owners}") for n in range(conversations)]
    last, order, sent = {}, [*range(conversations)], 0
    for turn in range(4):
        random.Random(turn).shuffle(order)
        for n in order:
            agent, canary = agents[n], f"canary_{n}_"
            agent.world, agent.thinking = replicas[(n + turn) % len(replicas)], n % 3 < 2
            agent.tools += [tool(canary)] * (turn == 1)
            agent.system += f"\n\nNote for {canary}." * (turn == 2)
            words = "OK." if agent.thinking else f"said_aloud {secrets.token_hex(100)}"
            reply = [CALL] if n % 3 == 0 else [{"type": "text", "text": words}]
            result = agent.turn(*reply, say=f"said_aloud {canary}", content=f"said_aloud {canary}")
            assert not turn or (result.hits(last[n]) and result.conversation == last[n].conversation), result.reason
            assert set(re.findall(r"canary_\d+_", result.seen.raw.decode() + result.reason)) <= {canary}
            last[n], sent = result, sent + 1
    assert len({result.conversation for result in last.values()}) == conversations
    metrics = replicas[0].get("/metrics").body
    for kept, proof in ((dump(database), b"canary_0_"), (log().encode(), b"carried"), (metrics, b"keepwarm_")):
        assert proof in kept
        assert not re.search(b"sk-secret|said_aloud|hunter2", kept)
    return sent
