"""One replay, from the recorded rows to a result for each request."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from keepwarm.analysis.rehearsal import temporary_store
from keepwarm.analysis.replay.difference import Differences
from keepwarm.analysis.replay.recorded import Recorded, read, settings_of
from keepwarm.analysis.replay.rerun import Rerun
from keepwarm.analysis.replay.targets import Answer, Target
from keepwarm.api.errors import REFUSALS
from keepwarm.api.tools import Tool
from keepwarm.engine import Refusal, Whole, Wire
from keepwarm.errors import KeepwarmError
from keepwarm.settings import Settings
from keepwarm.store import versions
from keepwarm.store.ledger import Arm, Ledger, Row
from keepwarm.store.turns import Turns
from keepwarm.text import printable


class Result(Struct):
    request: int
    action: str
    billed: Answer  # at the time
    sha256: str | None = None  # of the recorded wire request; None if there is no recording
    identical: bool = False  # the engine makes the same bytes and betas now
    new_action: str = ""
    new_reason: str = ""
    diff: list[str] = []
    as_recorded: Answer | None = None  # None if it was not sent
    as_changed: Answer | None = None


class ReplayPlan(NamedTuple):
    settings: Callable[[dict[str, Any]], Settings]  # from those that a request was recorded under
    as_recorded: Target | None
    as_changed: Target | None
    arm: Arm | None = None
    tools: Mapping[str, Tool] = {}
    out: Path | None = None


def is_sent(row: Row) -> bool:
    """A request that met an outage or a rate limit left nothing in the cache, and the client sent it again."""
    return row.kind != "refresh" and row.recording is not None and (row.usage is not None or row.status in (200, 400))


def chosen_tools(ledger: Ledger, rows: list[Row], choices: Sequence[str]) -> dict[str, Tool]:
    turns, tools = Turns(ledger.database), {}
    for choice in choices:
        name, _, number = choice.rpartition("=")
        if not (name and number.removeprefix("v").isdecimal()):
            raise KeepwarmError(f"--tool takes NAME=VERSION, such as search=2, and not {printable(choice)!r}.")
        version = versions.find(ledger.database, name, int(number.lstrip("v")))
        tool = versions.definition(ledger.database, version.digest)
        declared = (each.name for stored in {row.tools for row in rows} if stored for each in turns.tools(stored)[1])
        if tool is None or tool.name not in declared:
            raise KeepwarmError(f"This conversation never declared {printable(name)}. Name one of its own tools.")
        tools[tool.name] = tool
    return tools


def replay(ledger: Ledger, rows: list[Row], plan: ReplayPlan) -> Iterator[Result]:
    with temporary_store() as scratch:
        recorded_under = settings_of(ledger, rows)
        rerun = Rerun(plan.settings(recorded_under), scratch, ledger.database, plan.arm, plan.tools)
        differences, index = Differences(), 0
        for item in read(ledger, rows):
            if isinstance(item, Recorded) and item.envelope.settings != recorded_under:
                # The gateway was restarted with other settings, or another replica answered.
                recorded_under, ids = item.envelope.settings, rerun.ids
                rerun = Rerun(plan.settings(recorded_under), scratch, ledger.database, plan.arm, plan.tools)
                rerun.ids = ids
            row = item if isinstance(item, Row) else item.row
            if row.kind == "refresh":
                rerun.refresh(row)
                for target in filter(None, (plan.as_recorded, plan.as_changed)):
                    target.refresh(row)
                continue
            action = row.action if row.arm == "keepwarm" else "passed"
            result = Result(index, action, Answer(row.status or 0, row.usage, row.cost_usd, row.error or ""))
            if isinstance(item, Recorded):
                _run(item, result, plan, rerun, differences)
            yield result
            index += 1


def _run(recorded: Recorded, result: Result, plan: ReplayPlan, rerun: Rerun, differences: Differences) -> None:
    result.sha256 = sha256(recorded.wire.body).hexdigest()
    _save(plan.out, f"{result.request:04}.json", recorded.wire.body)
    if plan.as_recorded and is_sent(recorded.row):
        result.as_recorded = plan.as_recorded.send(recorded, recorded.wire)

    def upstream(wire: Wire) -> Whole:
        """The engine is shown the recorded reply, since that is what the client's next request echoes."""
        result.identical = wire.is_same_as(recorded.wire)
        if not result.identical:
            result.diff = differences.between(recorded.wire, wire)
            _save(plan.out, f"{result.request:04}.changed.json", wire.body)
        if plan.as_changed and is_sent(recorded.row):
            result.as_changed = plan.as_changed.send(recorded, wire)
        # The recorded request already has every remedy that was tried, so its refusal must not ask for another.
        status = recorded.row.status or 200
        return Whole.recorded(422 if status in REFUSALS else status, recorded.reply)

    try:
        exchange = rerun.send(recorded, upstream)
        result.new_action, result.new_reason = exchange.action, exchange.reason
    except Refusal as refusal:
        result.new_action, result.as_changed = "refused", Answer(refusal.status, note=str(refusal))


def _save(folder: Path | None, name: str, body: bytes) -> None:
    if folder is None:
        return
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with open(folder / name, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            file.write(body)
    except OSError as error:
        raise KeepwarmError(f"Cannot write {folder / name}: {error.strerror}. Give --out an empty folder.") from error
