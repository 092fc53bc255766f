"""CPU time of /metrics, compare and the dashboard on large emulated ledgers, and of replay on long conversations."""

import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from keepwarm.analysis.metrics import Metrics
from keepwarm.store.ledger import COLUMNS
from keepwarm.web.dashboard import Dashboard
from tests.support.site import Agent, Site, keepwarm, pilot_day

_SHIFTED = {"id": "id + :shift", "parent": "parent + :shift", "conversation": "conversation || :copy"}


def _cpu(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def _grow(site: Site, seed: int, rows: int) -> None:
    """Copies of the first `seed` rows, as new conversations."""
    copy = (
        f"INSERT INTO requests SELECT {', '.join(_SHIFTED.get(c, c) for c in COLUMNS)} FROM requests WHERE id <= {seed}"
    )
    with site.database.transaction() as connection:
        last = connection.execute("SELECT MAX(id) FROM requests").fetchone()[0]
        connection.executemany(copy, [{"shift": shift, "copy": f"{shift:x}"} for shift in range(last, rows, seed)])


def _scan(site: Site) -> None:
    with site.database.reading() as connection:
        cursor = connection.execute("SELECT * FROM requests")
        while cursor.fetchmany(1000):
            pass


def _ledger(state: Path, rows: int) -> None:
    conversation = pilot_day(state, conversations=10, steps=19, words=700)[0]
    with closing(Site(state)) as site:
        _grow(site, 200, rows)
        baseline = _cpu(partial(_scan, site))
        print(f"\n{rows:,} rows; reading them all with no work takes {baseline:.2f} s")

        def report(name: str, work: Callable[[], object]) -> None:
            seconds = _cpu(work)
            print(f"  {name:<44}{seconds:8.3f} s{seconds / baseline:8.2f}x", flush=True)

        metrics = Metrics(site.ledger, site.settings.profiles, lambda: site.now)
        report("/metrics, first scrape, all rows from today", metrics.render)
        _grow(site, 200, rows + 1000)
        report("/metrics, after 1,000 more", metrics.render)
        report("compare", lambda: keepwarm("compare", state))
        dashboard = Dashboard(site.ledger, site.settings.profiles)
        with closing(dashboard.snapshots):
            report("dashboard, first page (partial)", partial(dashboard.page, "/", {}))
            report("dashboard, reading the rest", partial(_until_read, dashboard))
            _grow(site, 200, rows + 2000)
            report("dashboard, taking in 1,000 more", partial(dashboard.snapshots.latest, 600))
            for path in ("/", "/conversations", "/conversation", "/tools", "/pilot"):
                report(f"dashboard, {path}", partial(dashboard.page, path, {"id": conversation}))


def _until_read(dashboard: Dashboard) -> None:
    while dashboard.snapshots.latest().progress is not None:
        time.sleep(0.2)


def _replay(state: Path, requests: int) -> None:
    with closing(Site(state, record=True)) as site:
        agent = Agent(site, words=4000)
        baseline = _cpu(lambda: [agent.call(words=400) for _ in range(requests)])
        megabytes = sum(len(entry.raw) for entry in site.emulator.requests) / 1e6
    seconds = _cpu(lambda: keepwarm("replay", agent.conversation, "--state", state))
    print(
        f"replay, {requests} requests, {megabytes:.0f} MB on the wire, {state.stat().st_size / 1e6:.1f} MB stored: "
        f"{seconds:.2f} s, {seconds / baseline:.1f}x the recorded run"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        keepwarm("replay", "none", "--state", Path(folder) / "absent.db")  # imports are not what is measured
        for requests in (40, 400):
            _replay(Path(folder) / f"replay-{requests}.db", requests)
        for rows in (100_000, 1_000_000):
            _ledger(Path(folder) / f"ledger-{rows}.db", rows)


if __name__ == "__main__":
    main()
