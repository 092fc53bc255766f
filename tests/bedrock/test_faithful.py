"""A Converse request comes out as it went in, apart from cache points and the order of its tools."""

import json
from contextlib import closing
from tempfile import TemporaryDirectory

from hypothesis import given, settings
from hypothesis import strategies as st

from keepwarm.api.system import BOUNDARY
from keepwarm.bedrock.converse import takes_a_cache_point
from keepwarm.bedrock.driver import Bedrock
from keepwarm.bedrock.routes import ModelRoute
from keepwarm.engine import Call, Engine, Whole
from keepwarm.settings import Settings
from keepwarm.stage.transport import Blocking, run_now
from keepwarm.store.database import open_database
from tests.bedrock.support import MODEL, POINT, RULES, denying, tool

REPLY = {"output": {"message": {"content": [{"text": "OK."}]}}, "usage": {"inputTokens": 9, "outputTokens": 1}}
words = st.text(max_size=8) | st.sampled_from(["half a pair \ud83d", '"messages": [', RULES, f"{RULES}{BOUNDARY}\nHi."])
leaves = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5)
)
keys = st.sampled_from(["cachePoint", "cache_control", "messages", "type", "z", "a"])
data = st.dictionaries(keys, leaves | st.lists(st.dictionaries(keys, leaves, max_size=2), max_size=2), max_size=3)
sources = st.sampled_from([{"bytes": "aGk="}, {"s3Location": {"uri": "s3://b/k"}}, {"text": "Hi."}])
formats = st.sampled_from(["pdf", "csv", "png"])
media = st.fixed_dictionaries({"format": formats, "source": sources}, optional={"name": st.just("n"), "new": data})
texts = st.fixed_dictionaries({"text": words})
guarded = st.builds(lambda text: {"guardContent": {"text": text | {"qualifiers": ["query"]}}}, texts)
shown = st.one_of(*(st.fixed_dictionaries({kind: media}) for kind in ("image", "document", "video")), texts)
results = st.builds(
    lambda parts: {"toolResult": {"toolUseId": "t", "content": parts, "status": "success"}},
    st.lists(shown | st.fixed_dictionaries({"json": data}), max_size=2),
)
calls = st.builds(lambda arguments: {"toolUse": {"toolUseId": "t", "name": "a", "input": arguments}}, data)
thoughts = st.sampled_from([{"reasoningText": {"text": "Hm.", "signature": "s"}}, {"redactedContent": "aGk="}])
reasoning = st.fixed_dictionaries({"reasoningContent": thoughts})
unknown = st.fixed_dictionaries({"newKind": data})


def message(role, blocks):
    content = st.lists(blocks, min_size=1, max_size=3)
    return st.fixed_dictionaries({"role": st.just(role), "content": content}, optional={"new": data})


asked = message("user", shown | guarded | results | unknown)
answered = message("assistant", texts | calls | reasoning | unknown)
parameters = st.fixed_dictionaries(
    {},
    optional={
        "newField": data,
        "guardrailConfig": st.just({"guardrailIdentifier": "g", "guardrailVersion": "1"}),
        "inferenceConfig": st.just({"maxTokens": 9, "temperature": 0.5}),
        "outputConfig": st.sampled_from([{"effort": "low"}, {"effort": "high"}]),
        "additionalModelRequestFields": st.just(
            {"anthropic_beta": ["b"], "tools": [{"type": "bash_1", "name": "bash"}]}
        ),
    },
)
TOOLS = [tool("a"), tool("b", RULES[:5000]), {"systemTool": {"name": "s"}}, tool("c")]
TOOLS[-1]["toolSpec"] |= {"strict": True, "defer_loading": True}
# Every setting that would change a Messages request.
EAGER = {"reversible": False, "workarounds": True, "defer": ("*",), "history": "patient", "instructions": "supersede"}


def lists_of(body):
    return [body["toolConfig"]["tools"], body["system"], *(message["content"] for message in body["messages"])]


def meaning(body):
    """As text, so that the order of keys counts too."""
    body = json.loads(json.dumps(body))
    for listed in lists_of(body):
        listed[:] = [entry for entry in listed if "cachePoint" not in entry]
    body["toolConfig"]["tools"].sort(key=json.dumps)
    return json.dumps(body)


def followed_by_a_point(body):
    return [listed[at - 1] for listed in lists_of(body) for at, entry in enumerate(listed) if "cachePoint" in entry]


@settings(max_examples=40)
@given(st.data())
def test_only_cache_points_and_the_order_of_tools_change(data):
    draw, wires = data.draw, []
    options = draw(st.sampled_from([{}, EAGER, {"ttl": "1h"}, {"policy": denying("other")}]))
    # A long opening is recognised by its hash, and is written by another path.
    opening = [{"role": role, "content": [{"text": RULES[:5000]}]} for role in ("user", "assistant") * 10]
    history, system = draw(st.sampled_from([[], opening])), [{"text": RULES}]

    def upstream(wire):
        wires.append(json.loads(wire.body))
        return Whole(200, json.dumps(REPLY).encode())

    with TemporaryDirectory() as folder, closing(open_database(f"{folder}/state.db")) as store:
        bedrock = Bedrock(Engine(Settings(**options), store))
        for turn in range(4):
            history = [*history[draw(st.sampled_from([0, 0, 0, 2])) :], draw(asked)]
            system = draw(st.sampled_from([system, system, [*system, draw(texts | guarded)]]))
            tools = draw(st.permutations(TOOLS))[: draw(st.integers(3, 4))]
            body = {"messages": history, "system": system, "toolConfig": {"tools": tools}, **draw(parameters)}
            body = json.loads(json.dumps(body))
            for listed in draw(st.permutations(lists_of(body)))[: draw(st.sampled_from([0, 0, 1, 4]))]:
                listed.insert(draw(st.integers(1, len(listed))), POINT)
            call = Call(json.dumps(body).encode(), {"keepwarm-user": "u"}, "bedrock", "bedrock-invoke")
            driver = bedrock.driver(ModelRoute(MODEL, "converse"), call, Blocking(upstream))
            run_now(driver.start())

            assert driver.exchange.intent, driver.exchange.reason
            assert meaning(wires[turn]) == meaning(body)
            marked = followed_by_a_point(wires[turn])
            assert (0 if turn else 1) <= len(marked) <= 4
            ours = [entry for entry in marked if entry not in [*followed_by_a_point(body), *TOOLS]]
            assert all(map(takes_a_cache_point, ours))
            history = [*history, draw(answered)]
