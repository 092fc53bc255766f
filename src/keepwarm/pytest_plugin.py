"""Fixtures that put an agent on the emulator, and fail its test if it loses the cache.

pytest loads this module in every run, so it imports the rest of keepwarm only when a fixture is used.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    import anthropic

    from keepwarm.emulator import Emulator

_WATCHED = pytest.StashKey["Emulator"]()
_STORE = pytest.StashKey[Path]()
_URL = "http://emulator.invalid"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("keepwarm_deployed", "Put keepwarm in front of the emulator in every test.", "bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "keepwarm_allow(*causes): this test may lose the cache for these causes")
    config.addinivalue_line("markers", "keepwarm_deployed(**settings): put keepwarm in front of the emulator")


def _deployed_settings(request: pytest.FixtureRequest) -> dict[str, Any] | None:
    """None unless the agent is deployed behind keepwarm. A test never refreshes, observes or holds out."""
    mark = request.node.get_closest_marker("keepwarm_deployed")
    if not (mark or request.config.getini("keepwarm_deployed")):
        return None
    return {"observe": False, "holdout": 0, "keep_alive": False, **(mark.kwargs if mark else {})}


@pytest.fixture
def _keepwarm_middleware(request: pytest.FixtureRequest, keepwarm_emulator: "Emulator") -> Iterator[list[Any]]:
    if (settings := _deployed_settings(request)) is None:
        yield []
        return
    from keepwarm.middleware import Middleware

    with closing(Middleware(**settings)) as middleware:
        yield [middleware]


@pytest.fixture
def keepwarm_emulator(
    request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch, tmp_path_factory: pytest.TempPathFactory
) -> "Emulator":
    """An offline Messages API. The test fails if the requests to it lose the cache."""
    from keepwarm.emulator import Emulator

    emulator = request.node.stash[_WATCHED] = Emulator()
    # A keepwarm that the test itself starts must know what the emulator is, and must leave the real store alone.
    store = request.node.stash[_STORE] = tmp_path_factory.mktemp("keepwarm") / "state.db"
    monkeypatch.setenv("KEEPWARM_PLATFORM", emulator.platform)
    monkeypatch.setenv("KEEPWARM_STATE", str(store))
    return emulator


@pytest.fixture
def keepwarm_client(keepwarm_emulator: "Emulator", _keepwarm_middleware: list[Any]) -> Iterator["anthropic.Anthropic"]:
    """An `anthropic.Anthropic` on `keepwarm_emulator`."""
    import anthropic
    import httpx2

    http = httpx2.Client(transport=keepwarm_emulator.transport())
    with anthropic.Anthropic(
        api_key="dummy", base_url=_URL, http_client=http, middleware=_keepwarm_middleware
    ) as client:
        yield client


@pytest.fixture
def keepwarm_async_client(keepwarm_emulator: "Emulator", _keepwarm_middleware: list[Any]) -> "anthropic.AsyncAnthropic":
    """An `anthropic.AsyncAnthropic` on `keepwarm_emulator`."""
    import anthropic
    import httpx2

    http = httpx2.AsyncClient(transport=keepwarm_emulator.transport())
    return anthropic.AsyncAnthropic(api_key="dummy", base_url=_URL, http_client=http, middleware=_keepwarm_middleware)


@pytest.fixture
def keepwarm_url(
    request: pytest.FixtureRequest, keepwarm_emulator: "Emulator", monkeypatch: pytest.MonkeyPatch
) -> Iterator[str]:
    """`keepwarm_emulator` on loopback, also set as ANTHROPIC_BASE_URL, for an agent that makes its own client."""
    with ExitStack() as stack:
        url = stack.enter_context(keepwarm_emulator.serve())
        monkeypatch.setenv("KEEPWARM_UPSTREAM", url)
        if (settings := _deployed_settings(request)) is not None:
            from keepwarm.gateway.private import gateway_for_a_test

            url = stack.enter_context(gateway_for_a_test(settings))
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
        monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
        yield url


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    """Checked here, since a check in a fixture's teardown would count as an error beside a passed test."""
    result = yield
    if emulator := item.stash.get(_WATCHED, None):
        from keepwarm.analysis.explain.watch import losses

        allowed = {cause for mark in item.iter_markers("keepwarm_allow") for cause in mark.args}
        store = item.stash[_STORE]
        if found := losses(emulator, allowed, store if store.exists() else None):
            advice = 'If that is meant, mark the test with @pytest.mark.keepwarm_allow("CAUSE").'
            pytest.fail("\n".join(["The agent lost the cache.", *found, advice]), pytrace=False)
    return result
