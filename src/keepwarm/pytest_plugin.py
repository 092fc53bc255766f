"""Fixtures that put an agent on the emulator, and fail its test if it moves the cached prefix.

pytest loads this module in every run, so it imports the rest of keepwarm only when a fixture is used.
"""

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import anthropic

    from keepwarm.emulator import Emulator

_WATCHED = pytest.StashKey["Emulator"]()
_URL = "http://emulator.invalid"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "keepwarm_allow(*causes): this test may move the prefix for these causes")


@pytest.fixture
def keepwarm_emulator(request: pytest.FixtureRequest) -> "Emulator":
    """An offline Messages API. The test fails if a request to it does not extend the one before."""
    from keepwarm.emulator import Emulator

    emulator = request.node.stash[_WATCHED] = Emulator()
    return emulator


@pytest.fixture
def keepwarm_client(keepwarm_emulator: "Emulator") -> Iterator["anthropic.Anthropic"]:
    """An `anthropic.Anthropic` on `keepwarm_emulator`."""
    import anthropic
    import httpx2

    http = httpx2.Client(transport=keepwarm_emulator.transport())
    with anthropic.Anthropic(api_key="dummy", base_url=_URL, http_client=http) as client:
        yield client


@pytest.fixture
def keepwarm_async_client(keepwarm_emulator: "Emulator") -> "anthropic.AsyncAnthropic":
    """An `anthropic.AsyncAnthropic` on `keepwarm_emulator`."""
    import anthropic
    import httpx2

    http = httpx2.AsyncClient(transport=keepwarm_emulator.transport())
    return anthropic.AsyncAnthropic(api_key="dummy", base_url=_URL, http_client=http)


@pytest.fixture
def keepwarm_url(keepwarm_emulator: "Emulator", monkeypatch: pytest.MonkeyPatch) -> Iterator[str]:
    """`keepwarm_emulator` on loopback, also set as ANTHROPIC_BASE_URL, for an agent that makes its own client."""
    with keepwarm_emulator.serve() as url:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")
        monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
        yield url


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    """Checked here, since a check in a fixture's teardown would count as an error beside a passed test."""
    result = yield
    if emulator := item.stash.get(_WATCHED, None):
        from keepwarm.analysis.explain.watch import prefix_moves

        allowed = {cause for mark in item.iter_markers("keepwarm_allow") for cause in mark.args}
        if moves := prefix_moves(emulator, allowed):
            advice = 'If that is meant, mark the test with @pytest.mark.keepwarm_allow("CAUSE").'
            pytest.fail("\n".join(["The agent moved the cached prefix.", *moves, advice]), pytrace=False)
    return result
