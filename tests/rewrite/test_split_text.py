"""Long texts that keepwarm splits read the same to the model, and are split only where no thinking is put at risk."""

import pytest

from tests.support.world import OPUS, Agent, World, blocks, prose, text

CHECKS_NO_THINKING = "claude-opus-5"
RULES = "".join(f"  Rule {n}, é🙂: {prose(n, 30)} is {n}" + ("\n", "\r\n", "\n\n\n")[n % 3] for n in range(40))


def caller(world, section, number, **fields):
    """One of many, whose long text ends in a line of its own."""
    agent, words = Agent(world, tools=0, system="Be brief.", **fields), f"{RULES}{number} orders are open \n"
    if section == "system":
        agent.system = words
    else:
        agent.messages = [{"role": "user", "content": words}]
    world.advance(5)
    return agent


def blocks_in(body, section):
    return blocks({"content": body["system"]} if section == "system" else body["messages"][0])


@pytest.mark.parametrize("via", ["engine", "gateway", "middleware"])
@pytest.mark.parametrize("section", ["system", "messages"])
def test_split_text_reads_as_the_client_wrote_it(tmp_path, section, via):
    with World(tmp_path, via, reversible=False) as world, World(tmp_path, "direct") as direct:
        for number in range(8):
            agents = [caller(each, section, number) for each in (world, direct)]
            for _ in range(2):
                ours, theirs = (agent.turn(text("Done.")) for agent in agents)
                assert len(ours.attempts) == 1
                assert ours.seen.system_text == theirs.seen.system_text != ""
                assert ours.seen.passages == theirs.seen.passages != []
        assert len(blocks_in(ours.wire, section)) > 1
        assert world.cost() < 0.8 * direct.cost()


@pytest.mark.parametrize(
    ("model", "settings", "is_split"),
    [
        (OPUS, {}, False),
        (CHECKS_NO_THINKING, {}, True),
        (CHECKS_NO_THINKING, {"markers": "off"}, False),
        (OPUS, {"reversible": False, "platform": None}, False),
    ],
    ids=["thinking is at stake", "it is not", "markers are off", "an unknown upstream"],
)
@pytest.mark.parametrize("section", ["system", "messages"])
def test_text_is_split_only_where_that_is_safe(tmp_path, section, model, settings, is_split):
    with World(tmp_path, **settings) as world:
        agents = (caller(world, section, number, model=model) for number in range(8))
        results = [agent.turn(text("Done.")) for agent in agents for _ in range(2)]
    assert any(len(blocks_in(result.wire, section)) > 1 for result in results) == is_split


def test_turning_markers_off_ends_a_split_that_no_thinking_needs(tmp_path):
    with World(tmp_path) as world:
        for number in range(8):
            agent = caller(world, "system", number, model=CHECKS_NO_THINKING, thinking=False)
            before = agent.turn(text("Done."))
        world.settings.markers = "off"
        world.restart()
        after = agent.turn(text("Done."))
    assert len(blocks_in(before.wire, "system")) > 1
    assert after.wire["system"] == agent.system
