"""The fault drills at full size, against the emulator: `python -m bench.faults [kills|replicas|outage]`."""

import sys
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from keepwarm.store.database import open_database
from tests.faults import operations
from tests.faults.drills import interleave, kill_at_random
from tests.gateway.support import Served, Upstream
from tests.store.cluster import Cluster


def kills(count: int = 200) -> None:
    with tempfile.TemporaryDirectory() as folder, Upstream() as upstream:
        with Served(upstream, f"{folder}/state.db") as gateway:
            events = kill_at_random(gateway, upstream, count)
        with closing(open_database(f"{folder}/state.db")) as database:
            assert database.rows("PRAGMA integrity_check") == [("ok",)]
    print(f"{count} kills, with no 400, rebase or lost prefix. Requests: {dict(events)}")


def replicas(conversations: int = 1000, owners: int = 50) -> None:
    with Cluster() as cluster, Upstream() as upstream, ExitStack() as stack:
        state = cluster.new_store()
        served = [stack.enter_context(Served(upstream, state)) for _ in range(3)]
        database = stack.enter_context(closing(open_database(state)))
        sent = interleave(served, database, conversations, owners, lambda: "".join("".join(s.log) for s in served))
    print(f"{conversations} conversations of {owners} owners, {sent} requests over 3 replicas: no miss and no leak")


def outage() -> None:
    with tempfile.TemporaryDirectory() as folder, Cluster() as cluster, Upstream() as upstream:
        phases = operations.outage(cluster, upstream, Path(folder), clients=3, answers=20, workers=2, pause=0.2)
    print("No unaltered conversation failed, and none lost any thinking. Requests, with the emulated cache:")
    for phase, counts in phases.items():
        share = counts.pop("read") / counts.pop("prompt")
        print(f"{phase}: {dict(sorted(counts.items()))}; {share:.0%} of input tokens read")


def main() -> None:
    drills = {"kills": kills, "replicas": replicas, "outage": outage}
    for name in sys.argv[1:] or drills:
        drills[name]()


if __name__ == "__main__":
    main()
