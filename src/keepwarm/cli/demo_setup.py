"""What the demos share: filler text, and an SDK client on an emulator, with or without the gateway between them."""

import random
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from pathlib import Path

import anthropic
import httpx2

from keepwarm.api.usage import Usage, cost_usd
from keepwarm.emulator import Emulator
from keepwarm.engine import Engine
from keepwarm.gateway.server import in_thread
from keepwarm.settings import Settings
from keepwarm.store.database import open_database

MODEL = "claude-opus-5-6"
WORDS = "order invoice customer refund ledger parcel carrier status amount region account policy record total".split()  # noqa: SIM905


def prose(seed: object, words: int) -> str:
    return " ".join(random.Random(str(seed)).choices(WORDS, k=words))


def rules(count: int) -> str:
    return "\n".join(f"Rule {n}: {prose(n, 60)}." for n in range(count))


def dollars(usages: Iterable[Usage]) -> float:
    model = Settings().profiles.get(MODEL).model
    return sum(cost_usd(usage, model) or 0 for usage in usages)


@contextmanager
def _gateway(upstream: str) -> Iterator[str]:
    """It has default settings and a store of its own, whatever the user has configured."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        settings = Settings(upstream=upstream, platform="anthropic", port=0, state=str(Path(folder) / "state.db"))
        with closing(open_database(settings.state)) as database, in_thread(Engine(settings, database)) as url:
            yield url


@contextmanager
def connect(emulator: Emulator, *, through_keepwarm: bool) -> Iterator[anthropic.Anthropic]:
    with (
        emulator.serve() as upstream,
        _gateway(upstream) if through_keepwarm else nullcontext(upstream) as url,
        httpx2.Client(trust_env=False) as http,
    ):
        yield anthropic.Anthropic(base_url=url, api_key="demo", max_retries=0, http_client=http)
