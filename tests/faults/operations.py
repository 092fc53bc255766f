"""The outage drill. Under load on three replicas, PostgreSQL stops, a replica is added, the settings are reloaded, and
PostgreSQL starts again. The tests run it small, and `python -m bench.faults outage` at full size.
"""

import hashlib
import json
import random
import signal
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from keepwarm.emulator import Reply
from tests.faults.drills import FULL_REPLY, SYSTEM, echo
from tests.gateway.support import HEADERS, Served, until
from tests.support.world import Agent, tool

PHASES = ("before", "database down", "replica added", "settings reloaded", "database back")
_TURNS = 10  # of an unaltered conversation, after which another begins


def _counting_thoughts(handler):
    """The upstream itself says how much thinking reached it."""
    response = handler.emulated()
    handler.reply(response.body, response.status, response.headers | {"thoughts": handler.body.count(b'"signature"')})


def _token_table(name):
    return f'[tokens.{name}]\nsha256 = "{hashlib.sha256(name.encode()).hexdigest()}"\nlabels = "team={name}"\n'


class _Load:
    """Each request goes to any replica, as from a load balancer. Any answer but the expected ones ends the drill."""

    def __init__(self, replicas, pause):
        self.replicas, self.phase, self.done = replicas, PHASES[0], threading.Event()
        self.counts, self._pause, self._counting = defaultdict(Counter), pause, threading.Lock()
        self.answers = defaultdict(Counter)  # by phase, and then by client

    def unaltered(self, seed):
        """It never retries."""
        chance = random.Random(seed)
        while not self.done.is_set():
            agent = self._agent(chance)
            while agent.turns < _TURNS and not self.done.is_set():
                assert self._turn(agent, chance, "unaltered"), "an unaltered conversation was told to wait"

    def altered(self, seed):
        """One conversation, which changes its tools at every other turn, and retries as an SDK does."""
        chance = random.Random(seed)
        agent = self._agent(chance)
        while not self.done.is_set():
            if agent.turns % 2:
                agent.tools[3:] = [tool(f"added_at_{agent.turns}")]
            self._turn(agent, chance, "altered")

    def altered_meanwhile(self, seed):
        """It goes on into the outage, which leaves a gap in its record, and then changes its tools."""
        chance = random.Random(seed)
        agent = self._agent(chance)
        while not self.done.is_set():
            agent.tools[3:] = [tool("added")] * (self.phase in PHASES[2:])
            self._turn(agent, chance, "altered")

    def begun_meanwhile(self, seed):
        """It begins in the outage, and changes its tools before the store has seen any of it."""
        chance = random.Random(seed)
        while self.phase in PHASES[:2] and not self.done.is_set():
            assert self._turn(self._agent(chance), chance, "unaltered")
        agent = self._agent(chance)
        while not self.done.is_set():
            agent.tools[3:] = [tool("added")] * (self.phase in PHASES[3:] and agent.turns > 0)
            self._turn(agent, chance, "altered")

    def _agent(self, chance):
        names_its_user = chance.random() < 0.5
        return Agent(None, system=SYSTEM, metadata={"user_id": str(chance.getrandbits(40))} if names_its_user else {})

    def _turn(self, agent, chance, kind):
        time.sleep(self._pause)
        phase = self.phase
        response = chance.choice(self.replicas).ask(agent.request(), HEADERS | {"keepwarm-token": "pay"})
        if response.status == 503 and response.headers["x-should-retry"] == "true":
            assert phase != PHASES[-1], (kind, response.body)
            self._count(phase, {f"{kind}: told to retry": 1})
            return False
        assert response.status == 200, (phase, kind, response.body)
        assert int(response.headers["thoughts"]) == agent.turns, (phase, kind, response.headers.items())
        reply = json.loads(response.body)
        usage = reply["usage"]
        read, written = usage["cache_read_input_tokens"], usage["cache_creation_input_tokens"]
        self._count(phase, {kind: 1, "read": read, "prompt": read + written + usage["input_tokens"]})
        echo(agent, reply["content"])
        return True

    def _count(self, phase, counts):
        with self._counting:
            self.counts[phase].update(counts)
            self.answers[phase][threading.get_ident()] += 1


def outage(cluster, upstream, folder, *, clients=1, answers=3, workers=1, pause=0.02):
    """There are `clients` of each kind, and a phase lasts until each has had so many `answers`. Returns the counts."""
    upstream.default, upstream.emulator.responder = _counting_thoughts, lambda _: Reply(FULL_REPLY)
    settings, state = folder / "keepwarm.toml", cluster.new_store()
    settings.write_text(f"workers = {workers}\n{_token_table('pay')}")

    with ExitStack() as stack, ThreadPoolExecutor(4 * clients) as pool:

        def start_replica(_=None):
            return stack.enter_context(Served(upstream, state, "--config", str(settings)))

        def all_answer(status, path, token=""):
            return all(replica.get(path, {"keepwarm-token": token}).status == status for replica in replicas)

        def each_worker_logs(words, among):
            until(lambda: all(sum(words in line for line in each.log) == workers for each in among), seconds=60)

        def go_through(phase):
            def is_over():
                for client in running:
                    assert not client.done(), client.result()
                counts = [*load.answers[phase].values()]
                return len(counts) == len(running) and min(counts) >= answers

            load.phase = phase
            until(is_over, seconds=120)
            assert all_answer(200, "/readyz") and all_answer(200, "/livez")
            assert all_answer(200 if phase in (PHASES[0], PHASES[-1]) else 503, "/healthz")

        replicas = [*pool.map(start_replica, range(3))]
        load = _Load(replicas, pause)
        kinds = [load.unaltered, load.altered, load.altered_meanwhile, load.begun_meanwhile] * clients
        running = [pool.submit(kind, seed) for seed, kind in enumerate(kinds)]
        try:
            go_through("before")
            cluster.crash()
            try:
                go_through("database down")
                replicas.append(start_replica())
                go_through("replica added")
                assert all_answer(401, "/metrics", "search")
                settings.write_text(settings.read_text() + _token_table("search"))
                for replica in replicas:
                    replica.process.send_signal(signal.SIGHUP)
                each_worker_logs("has reloaded", replicas)
                assert all_answer(503, "/metrics", "search")  # The token is taken, but the store is down.
                go_through("settings reloaded")
            finally:
                cluster.start()
            each_worker_logs("is now in use", replicas[3:])
            until(lambda: all_answer(200, "/healthz"))
            go_through("database back")
            assert all_answer(200, "/metrics", "search")
        finally:
            load.done.set()
        for client in running:
            client.result()
    assert not [line for replica in replicas for line in replica.log if "Traceback" in line]
    return load.counts
