"""InvokeModel, and the Messages path on the same host, get the whole engine."""

import json
import logging

import anthropic
import pytest
from click.testing import CliRunner

import keepwarm
from keepwarm.api.profiles import EFFORT_BETA
from keepwarm.cli import main
from keepwarm.emulator import Reply
from tests.bedrock.support import MODEL, RULES, Agent, denying, tool

ARN = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc123"


def definition(name, words="Looks it up."):
    return {"name": name, "description": words, "input_schema": {"type": "object"}}


class Invoker:
    def __init__(self, client, *, streams=False, model=MODEL):
        self.client, self.streams, self.model = client, streams, model
        self.body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 100, "system": RULES, "messages": []}
        self.body["tools"] = [definition("find")]

    def say(self, text="Go on."):
        messages = self.body["messages"]
        calls = [block for block in messages[-1]["content"] if block["type"] == "tool_use"] if messages else []
        results = [{"type": "tool_result", "tool_use_id": call["id"], "content": text} for call in calls]
        messages.append({"role": "user", "content": results or text})
        send = self.client.invoke_model_with_response_stream if self.streams else self.client.invoke_model
        reply = send(modelId=self.model, body=json.dumps(self.body))
        content = self._assembled(reply["body"]) if self.streams else json.load(reply["body"])["content"]
        messages.append({"role": "assistant", "content": content})
        return reply["ResponseMetadata"]["HTTPHeaders"]["keepwarm-action"]

    def _assembled(self, stream):
        blocks = []
        for event in (json.loads(each["chunk"]["bytes"]) for each in stream):
            blocks += [event["content_block"]] if "content_block" in event else []
            for name, value in event["delta"].items() if event["type"] == "content_block_delta" else ():
                if name in ("text", "thinking", "signature"):
                    blocks[event["index"]][name] += value
        return blocks


def command(site, *arguments):
    done = CliRunner().invoke(main, [*arguments, "--state", site.state], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


@pytest.mark.parametrize(("way", "streams"), [("attached", False), ("attached", True), ("api key", True)])
def test_added_text_is_carried_and_the_betas_go_in_the_body(site, way, streams):
    agent = Invoker(site.client(way), streams=streams, model="global.anthropic.claude-opus-5-6")
    site.emulator.script(Reply.tool_use("find"))
    agent.body |= {"output_config": {"effort": "high"}, "anthropic_beta": ["mine-2026-01-01"]}
    agent.say("A long question. " * 500)
    agent.body["system"] += "Be brief.\n"
    assert agent.say() == "carried"
    first, second = site.emulator.requests
    assert second.usage.read == first.usage.cached > 3000
    assert second.body["anthropic_beta"] == ["mine-2026-01-01", EFFORT_BETA]
    assert "anthropic-beta" not in second.headers
    assert site.rows("read_tokens") == [(0,), (second.usage.read,)]


def test_text_stays_in_its_place_under_a_guardrail(site):
    client = site.client("attached")
    guardrail = {"guardrailIdentifier": "abc", "guardrailVersion": "1"}
    client.meta.events.register("provide-client-params", lambda params, **_: params.update(guardrail))
    agent = Invoker(client)
    agent.say()
    agent.body["system"] += "Be brief.\n"
    agent.say()
    agent.say()
    assert [entry.system_text for entry in site.emulator.requests[1:]] == [agent.body["system"]] * 2
    assert site.emulator.requests[-1].usage.read > 3000


@pytest.mark.parametrize(("way", "streams"), [("attached", False), ("attached", True), ("signed", True)])
def test_a_search_for_deferred_tools_is_hidden_from_the_client(site, way, streams):
    agent = Invoker(site.client(way, defer=("rare_*",)), streams=streams)
    agent.body["tools"] += [definition(f"rare_{number}", f"Handles case {number}. " * 60) for number in range(20)]
    site.emulator.script(Reply.search("rare_3", Reply.tool_use("rare_3"), kind="regex"), Reply.text("Done."))
    agent.say()
    agent.say()
    assert [block["type"] for block in agent.body["messages"][1]["content"]] == ["tool_use"]
    assert "rare_3" in site.emulator.requests[1].offered
    assert site.emulator.requests[1].usage.read > 3000


@pytest.mark.parametrize("way", ["attached", "signed"])
def test_keep_alive_refreshes_invoke_model_and_leaves_converse_alone(site, way):
    client = site.client(way, keep_alive=True, ttl="5m")
    options = {"state": site.state, "keep_alive": True, "ttl": "5m"}
    refresher = keepwarm.Middleware(clock=site.clock, **options) if way == "attached" else site.engine.keep_alive
    invoker, conversing = Invoker(client, streams=True), Agent(client)
    for _ in range(8):
        invoker.say("A long question. " * 300)
        conversing.say("A long question. " * 300)
        for _ in range(40):
            site.emulator.advance(10)
            refresher.refresh_due()
    refreshes = [entry for entry in site.emulator.requests if entry.body.get("max_tokens") == 0]
    assert {(entry.path.rpartition("/")[2], entry.status) for entry in refreshes} == {("invoke", 200)}
    assert [entry.usage.read > 3000 for entry in site.emulator.requests if "stream" in entry.path][-1]
    assert sum(entry.path.endswith("converse") for entry in site.emulator.requests) == 8


@pytest.mark.parametrize("sign", [None, "aws"])
def test_the_messages_path_is_read(site, sign):
    client = anthropic.Anthropic(base_url=site.gateway(sign=sign) + "/anthropic", api_key="dummy-api-key")
    for _ in range(2):
        client.messages.create(model=MODEL, max_tokens=9, system=RULES, messages=[{"role": "user", "content": "Hi."}])
    entry = site.emulator.requests[-1]
    assert (entry.path, entry.usage.read > 3000) == ("/anthropic/v1/messages", True)
    assert ("dummy-api-key" in str(entry.headers)) == (sign is None)


@pytest.mark.parametrize("kind", [Agent, Invoker])
def test_an_unknown_model_is_unpriced_until_the_logged_setting_names_it(site, kind, caplog):
    caplog.set_level(logging.WARNING)
    agent = kind(site.client("api key"), model=ARN)
    agent.say()
    agent.say()
    assert [cost for tokens, cost in site.rows("output_tokens, cost_usd") if tokens] == [None, None]
    assert caplog.text.count(f'[models."{ARN}"] like =') == 1
    assert "cachePoint" not in site.emulator.requests[-1].raw.decode()

    agent.client = site.client("api key", models={ARN: {"like": "claude-sonnet-4-5"}})
    agent.say()
    assert site.rows("cost_usd")[-1][0] > 0
    assert site.emulator.requests[-1].usage.cached > 3000


def test_another_makers_body_goes_as_it_came(site):
    body = json.dumps({"messages": [{"role": "user", "content": RULES}], "max_tokens": 9}).encode()
    with pytest.raises(Exception, match="anthropic_version"):
        site.client("signed").invoke_model(modelId="mistral.mistral-large-2407-v1:0", body=body)
    assert [entry.raw for entry in site.emulator.requests] == [body]


def test_a_policy_lets_an_embedding_pass_but_not_a_chat_that_it_cannot_read(site):
    client = site.client("attached", policy=denying("refund"))
    for body, words in (({"inputText": "A tool."}, "anthropic_version"), ({"messages": []}, "policy cannot check")):
        with pytest.raises(client.exceptions.ValidationException, match=words):
            client.invoke_model(modelId="amazon.titan-embed-text-v2:0", body=json.dumps(body))
    assert (len(site.emulator.requests), site.rows("id")) == (1, [])


def test_a_token_count_is_signed_and_passed(site):
    asked = {"converse": {"messages": [{"role": "user", "content": [{"text": RULES}]}]}}
    assert (
        site.client("signed", policy=denying("refund")).count_tokens(modelId=MODEL, input=asked)["inputTokens"] > 3000
    )
    assert site.rows("id") == []


@pytest.mark.parametrize(("kind", "is_offered"), [(Invoker, True), (Agent, False)])
def test_advice_offers_a_way_round_tool_changes_only_where_it_would_work(site, kind, is_offered):
    client = site.client("attached")
    for task in range(3):
        agent = kind(client, model="us.anthropic.claude-sonnet-4-6")
        for step in range(6):
            agent.say(f"Task {task}, step {step}. " * 600)
            if kind is Invoker:
                agent.body["tools"].append(definition(f"extra_{step}"))
            else:
                agent.request["toolConfig"]["tools"].append(tool(f"extra_{step}"))
    items = json.loads(command(site, "advise", "--json"))["advice"]
    assert bool({name for item in items for name in item["settings"]} & {"defer", "workarounds"}) == is_offered
    assert items


@pytest.mark.parametrize("kind", [Agent, Invoker])
def test_a_recording_replays(site, kind):
    agent = kind(site.client("attached", record=True), streams=True)
    for _ in range(3):
        agent.say()
    ((conversation,),) = set(site.rows("conversation"))
    replayed = json.loads(command(site, "replay", conversation, "--json"))
    assert (replayed["rebuilt"], replayed["identical"]) == (3, 3)
    assert replayed["as_recorded_usd"] == pytest.approx(sum(cost for (cost,) in site.rows("cost_usd")))
