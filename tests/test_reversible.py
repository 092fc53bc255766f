"""Promise 6: an agent that changes nothing can leave keepwarm at any step, and keeps every thought."""

import random

import pytest

from keepwarm.emulator import Emulator
from keepwarm.engine import backlog
from keepwarm.rewrite.inputs import Inputs
from tests.support.fixtures import worlds  # noqa: F401
from tests.support.thoughts import dropping, store_down, thoughts_read
from tests.support.world import OPUS, Agent, prose, text, tool

# ruff: noqa: F811

RULES = "\n".join(f"Rule {n}: {prose(n, 60)}." for n in range(30))
DOCUMENTS = ["\n".join(prose((number, line), 40) for line in range(8)) for number in range(4)]
WAYS_OUT = ("direct", "lost store", "observe", "unshared worker", "store down")


@pytest.fixture(autouse=True)
def _no_wait_after_an_outage(monkeypatch):
    """An unchanged agent must not need what other workers saw of it meanwhile."""
    monkeypatch.setattr(backlog, "CATCH_UP_SECONDS", 0)


def named(name):
    return f"{RULES}\nThe user is {name}."


def with_documents(rng):
    return "\n".join([RULES, *rng.sample(DOCUMENTS, 2), f"Ticket {rng.random()}"])


class Deployment:
    """Workers in front of one API. Each request may take any way to it."""

    def __init__(self, worlds, **settings):
        self.emulator = Emulator()
        self._new = lambda **options: worlds(emulator=self.emulator, **settings, **options)
        self.main, self._other, self._direct = self._new(), self._new(), self._new(via="direct")

    def advance(self, seconds):
        self.main.advance(seconds)
        self._other.now = self.main.now

    def turn(self, agent, way, *reply):
        if way == "lost store":
            self.main, self.main.now = self._new(), self._other.now
        self.main.settings.observe = way == "observe"
        agent.world = {"direct": self._direct, "unshared worker": self._other}.get(way, self.main)
        if way == "store down":
            with store_down(self.main):
                return agent.send(*reply)
        return agent.send(*reply)


def unchanged_agents(rng):
    """The users of one application. Each has a prompt of its own, which it then leaves as it is."""
    prompt_of = rng.choice([named, lambda _: with_documents(rng), lambda _: RULES])
    options = {
        "markers": rng.choice(["", "top", "system last", "tools two"]),
        "model": rng.choice([OPUS, "claude-sonnet-5-6", "claude-opus-5-5"]),
        "output_config": rng.choice([None, {"effort": "high"}]),
    }
    tools = [tool(f"t{n}") for n in range(rng.choice([0, 3, 3]))]
    names_users, drops, has_a_rubric = (rng.random() < 0.5 for _ in range(3))
    for name in "ABCDEF":
        agent = Agent(None, rng.sample(tools, len(tools)), prompt_of(name), **options)
        agent.messages[0]["content"] = "\n".join([*DOCUMENTS * has_a_rubric, f"A question from {name}."])
        agent.headers = {"keepwarm-user": name} if names_users else {}
        yield dropping(agent) if drops else agent


def play(worlds, seed, **settings):
    """Gives what went wrong first, or None."""
    rng, deployment = random.Random(seed), Deployment(worlds, **settings)
    agents = [*unchanged_agents(rng)]
    # The first steps all go through keepwarm, which would learn from them where a split pays.
    for step in range(36):
        agent = agents[step] if step < 4 else rng.choice(agents)
        way = rng.choice(WAYS_OUT) if step >= 10 and rng.random() < 0.4 else "keepwarm"
        reply = [] if agent.tools and rng.random() < 0.6 else [text(f"Answer {step}.")]
        result = deployment.turn(agent, way, *reply)
        if (result.status, len(result.attempts)) != (200, 1) or thoughts_read(result) != agent.turns:
            return f"step {step}, by {way}: {result.status} after {len(result.attempts)} attempts, {result.reason}"
        agent.take(result)
        deployment.advance(rng.choice([1, 5, 20, 20, 400]))
    return None


@pytest.mark.parametrize("seed", range(8))
def test_no_thought_is_lost_and_no_request_is_sent_twice(worlds, seed):
    assert play(worlds, seed) is None


def test_the_property_fails_if_keepwarm_may_change_what_is_signed(worlds, monkeypatch):
    monkeypatch.setattr(Inputs, "may_sign", True)
    assert any(play(worlds, seed) for seed in range(8))


@pytest.mark.parametrize(("model", "reversible"), [(OPUS, True), (OPUS, False), ("claude-sonnet-4-6", True)])
def test_an_unchanged_agent_keeps_its_cache_though_each_request_meets_a_new_store(worlds, model, reversible):
    deployment, agent = Deployment(worlds, reversible=reversible), Agent(None, system=RULES * 15, model=model)
    agent.messages[0]["content"] = RULES * 3
    before = None
    for _ in range(6):
        result = deployment.turn(agent, "lost store")
        assert len(result.attempts) == 1 and (before is None or result.hits(before))
        agent.take(before := result)


def test_users_whose_names_end_the_prompt_can_go_direct(worlds):
    deployment = Deployment(worlds)
    agents = [Agent(None, system=named(f"user {n}")) for n in range(20)]
    for way in ("keepwarm", "keepwarm", "direct"):
        for agent in agents:
            result = deployment.turn(agent, way)
            assert (result.status, thoughts_read(result)) == (200, agent.turns)
            agent.take(result)


@pytest.mark.parametrize("drops", [False, True])
def test_prompts_with_retrieved_documents_need_no_shared_store(worlds, drops):
    rng, emulator = random.Random(0), Emulator()
    workers = [worlds(emulator=emulator) for _ in range(3)]
    for _ in range(10):
        agent = Agent(None, system=with_documents(rng))
        agent = dropping(agent) if drops else agent
        for number in range(3):
            agent.world = rng.choice(workers)
            result = agent.turn()
            assert (thoughts_read(result), len(result.attempts)) == (number, 1)


@pytest.mark.parametrize("drops", [False, True])
def test_a_conversation_that_was_split_by_request_keeps_its_thinking_on_a_new_store(worlds, drops):
    deployment = Deployment(worlds, reversible=False)
    agents = [Agent(None, system=named(f"user {n}")) for n in range(6)]
    for agent in map(dropping, agents) if drops else agents:
        agent.take(deployment.turn(agent, "keepwarm"))
    assert [*deployment.main.ledger.rows()][-1].altered
    results = [deployment.turn(agent, "unshared worker") for agent in agents]
    assert [thoughts_read(result) for result in results] == [1] * 6
    assert max(len(result.attempts) for result in results) == 2


@pytest.mark.parametrize(("asks", "way"), [(False, "lost store"), (True, "direct")])
def test_an_application_that_begins_to_think_late_keeps_its_thinking(worlds, asks, way):
    deployment = Deployment(worlds)
    for number in range(13):
        agent = Agent(None, system=named(f"user {number}"), thinking=number == 12)
        agent = dropping(agent) if asks and number == 12 else agent
        agent.take(deployment.turn(agent, "keepwarm"))
    assert [row.altered for row in deployment.main.ledger.rows()][-2:] == [True, not asks]
    assert thoughts_read(deployment.turn(agent, way)) == 1


def test_an_agent_whose_first_replies_had_no_thinking_can_still_go_direct(worlds):
    deployment = Deployment(worlds)
    for number in range(13):
        agent = Agent(None, system=named(f"user {number}"), thinking=number == 12)
        for _ in range(2):
            agent.take(deployment.turn(agent, "keepwarm"))
    assert thoughts_read(deployment.turn(agent, "direct")) == 2


def _without_a_default(agent):
    del agent.tools[0]["strict"]


def _with_outer_space(agent):
    agent.system = f"\n{agent.system}\n"


@pytest.mark.parametrize("change", [_without_a_default, _with_outer_space])
@pytest.mark.parametrize("way", WAYS_OUT)
def test_a_change_that_is_not_signed_does_not_tie_the_agent_to_keepwarm(worlds, change, way):
    deployment = Deployment(worlds)
    agent = Agent(None, [tool("a") | {"strict": False}, tool("b")], RULES)
    agent.take(deployment.turn(agent, "keepwarm"))
    change(agent)
    for next_way in ("keepwarm", "keepwarm", way):
        result = deployment.turn(agent, next_way)
        assert (thoughts_read(result), len(result.attempts)) == (agent.turns, 1)
        agent.take(result)


def test_deferral_and_splitting_together_keep_the_thinking_on_a_new_store(worlds):
    deployment = Deployment(worlds, reversible=False, defer=("t[12]",))
    agents = [Agent(None, system=named(f"user {n}")) for n in range(6)]
    for agent in agents:
        agent.take(deployment.turn(agent, "keepwarm"))
    assert [thoughts_read(deployment.turn(agent, "unshared worker")) for agent in agents] == [1] * 6


@pytest.mark.parametrize("user", [None, "clinic"])
@pytest.mark.parametrize(("question", "stock_reply"), [("Read the rules.", "OK"), ("File note 1.", "Sure.")])
@pytest.mark.parametrize(("lines", "tools"), [("", 4), ("\nThe patient is Bo.", 3)], ids=["a tool", "a line"])
def test_a_stock_reply_does_not_make_another_head_look_like_a_change(worlds, user, question, stock_reply, lines, tools):
    world, metadata = worlds(), user and {"user_id": user}
    for number in range(2):
        other = Agent(world, system=RULES, thinking=False, metadata=metadata)
        other.messages = [{"role": "user", "content": f"File note {number}."}]
        other.turn(text("OK"))
    agent = Agent(world, tools, RULES + lines, metadata=metadata)
    said = [("user", question), ("assistant", stock_reply), ("user", "Go on.")]
    agent.messages = [{"role": role, "content": words} for role, words in said]
    agent.turn()
    agent.world = worlds(emulator=world.emulator, via="direct")
    assert thoughts_read(agent.turn()) == 1


@pytest.mark.parametrize("route", ["big small small big", "small big big"])
@pytest.mark.parametrize("small", ["claude-haiku-4-5", "claude-opus-5"])
def test_a_turn_on_a_model_that_checks_nothing_costs_no_thought(worlds, small, route):
    world = worlds()
    direct = worlds(emulator=world.emulator, via="direct")
    for number in range(3):
        agent = Agent(world, system=RULES * 3 + named(number))
        for size in route.split():
            agent.fields["model"], agent.thinking = (OPUS, True) if size == "big" else (small, False)
            assert len(agent.turn().attempts) == 1
        agent.world = direct
        assert thoughts_read(agent.turn()) == 2
