"""Time of usage, /metrics, the dashboard, compare and forget on large emulated ledgers, and of replay."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from keepwarm.analysis.metrics import Metrics
from keepwarm.analysis.spend.bookkeeper import Bookkeeper
from keepwarm.web.pages import Pages
from tests.support.site import Agent, Site, keepwarm, pilot_day

_SEED = 200  # rows
_DAYS = 60
_SHIFTED = {
    "id": "id + :shift",
    "parent": "parent + :shift",
    "conversation": "conversation || :copy",
    "started": "started + :later",
    "labels": ":labels",
}


def _cpu(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def _grow(site: Site, rows: int, seconds_per_row: float) -> None:
    """Copies of the first rows, as later conversations of 40 teams and applications."""
    columns = [name for (name,) in site.database.rows("SELECT name FROM pragma_table_info('requests')")]
    values = ", ".join(_SHIFTED.get(column, column) for column in columns)
    with site.database.transaction() as connection:
        last = connection.execute("SELECT MAX(id) FROM requests").fetchone()[0]
        copies = [
            {"shift": shift, "copy": f"{shift:x}", "later": shift * seconds_per_row}
            | {"labels": f'{{"app":"a{number % 5}","team":"t{number % 8}"}}'}
            for number, shift in enumerate(range(last, rows, _SEED))
        ]
        connection.executemany(f"INSERT INTO requests SELECT {values} FROM requests WHERE id <= {_SEED}", copies)


def _scan(site: Site) -> None:
    with site.database.reading() as connection:
        cursor = connection.execute("SELECT * FROM requests")
        while cursor.fetchmany(1000):
            pass


def _ledger(state: Path, rows: int) -> None:
    conversation = pilot_day(state, conversations=10, steps=19, words=700)[0]
    with closing(Site(state)) as site:
        _grow(site, rows, _DAYS * 86_400 / rows)
        site.database.scrub(thorough=False)
        baseline = _cpu(partial(_scan, site))
        print(f"\n{rows:,} rows; reading them all with no work takes {baseline:.2f} s of CPU")

        def report(name: str, work: Callable[[], object]) -> None:
            seconds = _cpu(work)
            print(f"  {name:<52}{seconds:8.3f} s{seconds / baseline:8.3f}x", flush=True)

        report("adding them all to the totals, once", Bookkeeper(site.ledger, site.settings.profiles).catch_up)
        report(
            "usage --by team --by day", lambda: keepwarm("usage", "--state", state, "--by=team", "--by=day", "--csv")
        )
        report("/metrics, cold", Metrics(site.ledger, site.settings.profiles).render)
        pages = Pages(site.ledger, site.settings)
        pages.page("/absent", {})  # as the dashboard does when it starts
        report("dashboard, all of the overview's figures, cold", partial(pages.page, "/", {}))
        report("dashboard, until its advice follows", partial(_until_complete, pages, "/"))
        for path in ("/conversations", "/misses", "/conversation"):
            report(f"dashboard, {path}", partial(pages.page, path, {"id": conversation}))
        report("dashboard, /pilot, the first time", partial(_until_complete, pages, "/pilot"))
        report("compare", lambda: keepwarm("compare", state))
        site.now += (_DAYS + 1) * 86_400
        _beside(site, "sleep", ["-c", "import time; time.sleep(2)"])
        for command in (["usage"], ["forget", conversation]):
            _beside(site, command[0], ["-m", "keepwarm", *command, "--state", str(state)])


def _until_complete(pages: Pages, path: str) -> None:
    while 'http-equiv="refresh"' in pages.page(path, {})[1]:
        time.sleep(3)


def _beside(site: Site, name: str, arguments: list[str]) -> None:
    """How long a request takes while a command runs in another process."""
    began, longest = time.perf_counter(), 0.0
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as command:
        while command.poll() is None:
            asked = time.perf_counter()
            Agent(site, words=5).answer()
            longest = max(longest, time.perf_counter() - asked)
            time.sleep(0.01)
    print(
        f"  {name}, as a process: {time.perf_counter() - began:.2f} s; the slowest request took {longest * 1000:.0f} ms"
    )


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
