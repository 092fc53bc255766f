"""Prices as the ledger and `explain` give them, against sums worked out by hand."""

import json

import pytest

from keepwarm.analysis.explain.ledger import explain_ledger
from keepwarm.api.bill import BillTap, last_over_the_prompt, price_reply, read_passes
from keepwarm.api.usage import Usage, prices_for, terms_of
from keepwarm.emulator import Emulator, Reply
from keepwarm.features.keep_alive.refresh import _refresh_usd
from keepwarm.settings import load_profiles
from tests.emulator.talk import NO_SEARCH, without_search
from tests.support.site import Agent, Site, keepwarm, tool

PROFILES = load_profiles()
OPUS = "claude-opus-5-5"
MILLION = {"input_tokens": 1_000_000}
FALLBACK = "server-side-fallback-2026-07-01"
SEARCH = [
    {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search"},
    {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": []},
]


@pytest.fixture
def site(tmp_path):
    site = Site(tmp_path / "state.db")
    yield site
    site.close()


def searched(site, agent, rounds=1):
    reply = site.complete(agent.open(), Reply([*SEARCH * rounds, {"type": "tool_use", "name": "read"}]))
    answer = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": "ok"}
    agent.messages += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [answer]}]
    return [*site.ledger.rows()][-1]


@pytest.mark.parametrize(
    ("model", "usage", "where", "dollars"),
    [
        (OPUS, {"speed": "fast"}, (), 8),
        (OPUS, {"speed": "standard", "inference_geo": "global"}, (), 4),
        (OPUS, {"speed": "fast", "inference_geo": "us"}, (), 8.8),
        (OPUS, {"service_tier": "batch", "server_tool_use": {"web_search_requests": 3}}, (), 2.03),
        (f"{OPUS}@default", {}, ("vertex", "https://aiplatform.googleapis.com/v1/projects/p/locations/global/x"), 4),
        (f"{OPUS}@default", {}, ("vertex", "us-east5-aiplatform.googleapis.com"), 4.4),
        (OPUS, {}, ("vertex", "http://127.0.0.1/v1/projects/p/locations/europe-west1/x"), 4.4),
        ("us.anthropic.claude-opus-4-6-v1[1m]", {}, ("bedrock",), 5.5),
        ("global.anthropic.claude-opus-4-6-v1", {}, ("bedrock",), 5),
        (f"arn:aws:bedrock:eu-west-1:1:inference-profile/eu.anthropic.{OPUS}-v1:0", {}, ("bedrock",), 4.4),
        ("us.anthropic.claude-sonnet-4-20250514-v1:0", {}, ("bedrock",), 3),
        ("claude-haiku-4-5@20251001", {}, ("vertex",), 1),
        ("claude-fable-5-2-fast", {}, ("foundry",), 16),
        ("claude-mythos-preview", {}, (), 25),
        ("claude-unheard-of-fast", {"server_tool_use": {"web_search_requests": 1}}, (), None),
    ],
)
def test_a_million_input_tokens(model, usage, where, dollars):
    assert price_reply(MILLION | usage, model, PROFILES, *where).cost_usd == pytest.approx(dollars)


def test_the_prices_of_a_request_follow_its_length_and_terms():
    profile = PROFILES.get("claude-haiku-5-5")
    terms = terms_of(profile, {"inference_geo": "us"})
    reads = [prices_for(profile.model, tokens, terms).cache_read for tokens in (100_000, 100_001)]
    assert reads == pytest.approx([0.011, 0.055])


def test_two_short_passes_do_not_add_up_to_a_long_prompt():
    tap = BillTap()
    content = [*SEARCH, {"type": "text", "text": "Found."}]
    tap.read_whole(json.dumps({"content": content, "usage": {"input_tokens": 150_000}}).encode())
    assert price_reply(tap.usage, "claude-haiku-5-5", PROFILES, course=tap.course).cost_usd == pytest.approx(0.015)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("category", ["cyber", None, "bio"])
@pytest.mark.parametrize("said", [[], [{"type": "text", "text": "First,"}]])
def test_a_refusal_is_free_before_any_output_in_most_categories(site, stream, category, said):
    site.complete(Agent(site, stream=stream).open(), Reply(said, "refusal", category=category))
    (row,) = site.ledger.rows()
    assert (row.cost_usd > 0) == bool(said or category == "bio")


@pytest.mark.parametrize(("category", "attempts_billed"), [("cyber", 1), ("bio", 2)])
def test_a_refusal_that_another_model_takes_over(site, category, attempts_billed):
    site.betas = FALLBACK
    site.emulator.script(Reply(stop_reason="refusal", category=category))
    reply = site.complete(Agent(site, model="claude-opus-5", fallbacks="default").open(), None)
    (row,) = site.ledger.rows()
    assert reply["model"] == "claude-opus-4-8"
    assert round(row.cost_usd / (row.usage.written * 6.25e-6)) == attempts_billed


def test_fast_mode_doubles_the_cost_the_saving_and_the_loss(tmp_path):
    figures = []
    for speed in ("standard", "fast"):
        site = Site(tmp_path / f"{speed}.db")
        agent = Agent(site, model=OPUS, speed=speed).call()
        agent.tools["refund"] = tool("refund")
        agent.call()
        site.now += 600
        agent.call()
        (conversation,) = explain_ledger(site.ledger, PROFILES).conversations
        figures.append([conversation.cost_usd, conversation.saved_usd, conversation.steps[-1].miss.cost_usd])
        site.close()
    assert all(figures[0])
    assert figures[1] == pytest.approx([2 * figure for figure in figures[0]], rel=0.01)


@pytest.mark.parametrize("answered", [True, False])
def test_a_log_is_priced_on_its_terms(tmp_path, answered):
    def cost(**terms):
        body = {"model": OPUS, "max_tokens": 9, "messages": [{"role": "user", "content": "word " * 5000}], **terms}
        response = {"response": {"status": 200, "body": {"content": [], "usage": MILLION | terms}}} if answered else {}
        (tmp_path / "log.jsonl").write_text(json.dumps({"request": {"path": "/v1/messages", "body": body}, **response}))
        return json.loads(keepwarm("explain", tmp_path / "log.jsonl", "--json").stdout)["cost_usd"]

    assert cost(speed="fast", inference_geo="us") == pytest.approx(2.2 * cost(), rel=0.01)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("listed", [False, True])
def test_the_prompts_size_is_told_from_the_sum(site, stream, listed):
    site.emulator = Emulator(lists_iterations=listed)
    agent = Agent(site, stream=stream)
    row = searched(site, agent)
    entry = site.emulator.requests[-1]
    assert row.usage == entry.usage != entry.passes[-1]
    assert row.cost_usd == pytest.approx(entry.usage.usd(PROFILES.get(row.model).model.prices) + 0.01)
    assert agent.open().intent.inputs.parent.usage == (entry.passes[-1] if listed else None)


def test_passes_stored_by_the_first_release_are_read():
    stored = json.dumps([["m", {"input": 9}], ["m", {"input": 1, "read": 2}]])
    assert last_over_the_prompt(read_passes(stored)) == Usage(1, 2)


@pytest.mark.parametrize("stream", [False, True])
def test_a_hit_after_server_tools_is_not_explained_as_a_miss(site, stream):
    agent = Agent(site, stream=stream)
    agent.call()
    searched(site, agent)
    agent.tools["refund"] = tool("refund")
    agent.messages[-1]["content"][0]["content"] = "a long result " * 2000
    agent.call()
    (conversation,) = explain_ledger(site.ledger, PROFILES).conversations
    assert [step.miss for step in conversation.steps] == [None] * 3


def test_default_fallbacks_keep_carrying_where_they_all_take_it(site):
    site.betas = FALLBACK
    actions = {}
    for model in ("claude-fable-5-2", OPUS, "claude-haiku-5-5", "claude-sonnet-5-5"):
        agent = Agent(site, model=model, fallbacks="default").call()
        agent.tools["refund"] = tool("refund")
        actions[model] = agent.open().action
    assert [model for model, action in actions.items() if action != "carried"] == ["claude-sonnet-5-5"]


def test_a_fallback_brings_its_own_limits():
    model = PROFILES.get("claude-opus-5-6", "anthropic", ("claude-opus-5",)).model
    assert (model.strict_tool_limit, model.strict_optional_limit, model.later_system_overrides) == (20, 24, True)


@pytest.mark.parametrize(
    ("platform", "more"),
    [("bedrock", ["mythos-5-1"]), ("bedrock-invoke", ["fable-5-2", "mythos-5-2", "opus-5-6", "sonnet-5-6"])],
)
def test_bedrock_changes_effort_on_some_models(platform, more):
    able = {name for name in PROFILES.models if PROFILES.get(f"us.anthropic.{name}", platform).can.per_message_effort}
    assert able == {"claude-fable-5-1", OPUS, *(f"claude-{name}" for name in more)}


def test_a_refresh_is_priced_as_one_pass_on_the_requests_terms(site):
    site.restart(keep_alive=True)
    site.emulator = Emulator(lists_iterations=True)
    exchange = Agent(site, words=2000, model=OPUS, speed="fast").open()
    site.complete(exchange, Reply([*SEARCH, {"type": "text", "text": "Found."}]))
    (idle,) = site.engine.keep_alive.held.by_key.values()
    first = site.emulator.requests[-1].passes[0]
    assert _refresh_usd(idle) == pytest.approx(2 * (first.cached * 0.2 + first.input * 4) / 1e6)


def test_nothing_deferred_is_sent_where_there_is_no_tool_search(worlds):
    world = worlds(platform="foundry-azure", platforms=NO_SEARCH, emulator=without_search())
    body = {
        "model": OPUS,
        "max_tokens": 9,
        "system": "Be brief. " * 900,
        "messages": [{"role": "user", "content": "hi"}],
    }
    assert [entry.status for entry in world.post(body | {"tools": [tool("read")]}).attempts] == [200]
    assert world.post(body | {"tools": [tool("read"), tool("late") | {"defer_loading": True}]}).status == 400
