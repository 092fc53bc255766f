"""A gateway that lives as long as one command, or one test."""

import logging
import os
import signal
import subprocess
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

from msgspec import structs

from keepwarm.analysis.advise import NEWEST, advise_ledger
from keepwarm.analysis.figures import money_format
from keepwarm.api.usage import Usage
from keepwarm.bedrock.driver import CONVERSE_PLATFORM, INVOKE_PLATFORM
from keepwarm.engine import Engine, Exchange
from keepwarm.engine.stages import AFTER_THE_REPLY
from keepwarm.errors import KeepwarmError
from keepwarm.gateway import server
from keepwarm.gateway.guard import TOKEN_HEADER, is_loopback
from keepwarm.gateway.logs import configure_logging
from keepwarm.gateway.workers import warn_of_unknown_upstream
from keepwarm.settings import Settings, load_settings
from keepwarm.stage.services import Services
from keepwarm.store.database import open_database
from keepwarm.text import counted, printable


@dataclass
class _Totals:
    actions: Counter[str] = field(default_factory=Counter)
    usage: Usage = field(default_factory=Usage)
    cost: float = 0
    saved: float = 0
    unpriced: int = 0
    rows: deque[int] = field(default_factory=lambda: deque(maxlen=NEWEST))

    def add(self, services: Services, exchange: Exchange) -> Exchange:
        if row := exchange.row:
            self.actions["refreshes" if row.kind == "refresh" else exchange.action] += 1
            self.rows.append(row.id)
            self.usage += row.usage or Usage()
            self.cost += row.cost_usd or 0
            self.saved += row.saved_usd or 0
            self.unpriced += row.usage is not None and row.cost_usd is None
        return exchange

    def summary(self, *, observed: bool) -> str:
        if not self.actions:
            return "keepwarm: no requests came. Does the command read ANTHROPIC_BASE_URL, or AWS's endpoint variable?"
        actions = ", ".join(f"{count} {action}" for action, count in self.actions.items())
        unpriced = f" and {self.unpriced} unpriced requests" if self.unpriced else ""
        usd = money_format(self.cost)
        return (
            f"keepwarm: {counted(self.actions.total(), 'request')} ({actions}). "
            f"{self.usage.read:,} of {self.usage.prompt:,} input tokens came from the cache. "
            f"Spent {usd(self.cost)}{unpriced}; {'would have ' * observed}saved an estimated {usd(self.saved)}. "
            "`keepwarm explain` has the details."
        )


def run_behind_gateway(
    settings: Settings, program: Sequence[str], while_advising: AbstractContextManager[object]
) -> tuple[int, str]:
    """The command's exit status, and a summary. The advice in that can take seconds to work out."""
    configure_logging(settings, logging.WARNING)  # the terminal is the command's
    warn_of_unknown_upstream(settings)
    if is_loopback(settings.host):
        settings = structs.replace(settings, tokens={})  # With only their hashes, it cannot give the command one.
    totals = _Totals()
    engine = Engine(settings, open_database(settings.state), after=(*AFTER_THE_REPLY, totals.add))
    with server.in_thread(engine) as url:
        try:
            child = subprocess.Popen(program, env=_environment(settings, url))
        except OSError as error:
            raise KeepwarmError(f"Cannot run {program[0]!r}: {error.strerror}. Check the command after --.") from error
        signal.signal(signal.SIGINT, lambda *_: None)  # the terminal sends it to the command too
        signal.signal(signal.SIGTERM, lambda *_: child.terminate())
        status = child.wait()
    with while_advising:
        advice = _first_advice(engine, totals.rows)
    summary = advice + totals.summary(observed=settings.observe)
    engine.ledger.database.close()
    return status if status >= 0 else 128 - status, summary


def _first_advice(engine: Engine, rows: Collection[int]) -> str:
    """On this run's own requests, though others may share the store. The command's status must outlive a failure."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        first = advise_ledger(engine.ledger, engine.settings, rows=rows).first if rows else None
    except KeyboardInterrupt:
        return ""
    except Exception:
        logging.getLogger("keepwarm").exception("Could not work out the advice.")
        return ""
    return f"keepwarm: {printable(first.headline)} `keepwarm advise` has the rest.\n" if first else ""


@contextmanager
def gateway_for_a_test(flags: dict[str, Any]) -> Iterator[str]:
    """Gives its URL. It has the project's settings, apart from those that say who may reach it."""
    settings = load_settings(**flags)
    settings = structs.replace(settings, host="127.0.0.1", port=0, token=None, tokens={})
    with closing(open_database(settings.state)) as database, server.in_thread(Engine(settings, database)) as url:
        yield url


def _environment(settings: Settings, url: str) -> dict[str, str]:
    environment = dict(os.environ)
    if "ANTHROPIC_BASE_URL" not in environment and settings.platform_name == "anthropic":
        # Claude Code before 2.1.304 turns its tool search off behind any other base URL.
        environment.setdefault("ENABLE_TOOL_SEARCH", "true")
    if settings.token:
        headers = [environment.get("ANTHROPIC_CUSTOM_HEADERS"), f"{TOKEN_HEADER}: {settings.token}"]
        environment["ANTHROPIC_CUSTOM_HEADERS"] = "\n".join(filter(None, headers))
    direct = ",".join(filter(None, [environment.get("no_proxy") or environment.get("NO_PROXY"), settings.host]))
    if settings.platform_name in (INVOKE_PLATFORM, CONVERSE_PLATFORM):
        environment |= {"AWS_ENDPOINT_URL_BEDROCK_RUNTIME": url, "ANTHROPIC_BEDROCK_BASE_URL": url}
    return environment | {"ANTHROPIC_BASE_URL": url, "NO_PROXY": direct, "no_proxy": direct}
