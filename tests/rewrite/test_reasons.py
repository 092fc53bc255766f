import msgspec
import pytest

from keepwarm.rewrite.reasons import Reason, Why
from tests.support.world import Agent, tool


def test_every_reason_has_words_and_survives_a_recording():
    for reason in (why(Why.tool_added("refund")) for why in Why):
        assert "{" not in str(reason) and str(reason).isascii()
        assert msgspec.json.decode(msgspec.json.encode(reason), type=Reason) == reason


@pytest.mark.parametrize(
    ("platform", "code", "words"),
    [
        ("anthropic", "tool_added", "the tool refund was added"),
        (None, "unknown_platform", "the tool refund was added, and keepwarm does not know what this upstream accepts"),
    ],
)
def test_the_ledger_has_the_code_and_the_header_the_words(worlds, platform, code, words):
    agent = Agent(world := worlds(platform=platform), markers="system top", thinking=False)
    agent.turn()
    agent.tools.append(tool("refund"))
    assert agent.turn().reason.startswith(words)
    assert [row.reason_code for row in world.ledger.rows()] == ["first_request", code]
