import pytest

from tests.emulator.talk import EFFORT, HI, MCP, Talk, assistant, define, result, system, tool, use, user

RUN = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "code_execution", "input": {}}
RAN = {"type": "code_execution_tool_result", "tool_use_id": "srvtoolu_1", "content": {}}
COUNT = "/v1/messages/count_tokens"


def strict(name, count, kind="string", required=False):
    properties = {f"p{i}": {"type": kind} for i in range(count)}
    schema = {"type": "object", "properties": properties, "required": [*properties] * required}
    return tool(name, strict=True, input_schema=schema)


def test_a_server_call_stays_open_across_assistant_turns():
    api = Talk()
    still_open = [HI, assistant(RUN, use(1)), user(result(1)), assistant(use(2)), user(result(2))]
    assert "server tool call is unanswered" in api.send(*still_open, system("It is noon.")).error
    assert api.send(*still_open, system(define(tool("b")))).status == 200
    assert api.send(*still_open, assistant(RAN, use(3)), user(result(3)), system("It is noon.")).status == 200


@pytest.mark.parametrize(
    ("more", "limit", "error"),
    [({}, 24, "too many optional"), ({"kind": ["string", "null"], "required": True}, 16, "union types")],
)
def test_strict_parameters_are_counted_over_all_tools_and_depths(more, limit, error):
    def send(count, model="claude-opus-5-5"):
        inner = strict("b", count - 10, **more)["input_schema"]
        schema = {"type": "object", "properties": {"rows": {"type": "array", "items": inner}}, "required": ["rows"]}
        late = system(define(tool("b", strict=True, input_schema=schema)))
        return Talk().send(HI, late, tools=[strict("a", 10, **more)], model=model)

    assert send(limit).status == 200
    assert error in send(limit + 1).error
    assert send(limit + 1, "claude-opus-5-6").status == 200


def test_a_model_may_refuse_unknown_keywords_in_a_strict_schema():
    tools = [tool("a", strict=True, input_schema={"type": "object", "properties": {"x": {"nullable": True}}})]
    assert "'nullable'" in Talk().send(tools=tools).error
    assert Talk().send(tools=tools, model="claude-opus-5-5").status == 200


def test_counting_refuses_mcp_servers_and_on_bedrock_deferred_tools():
    servers = {"mcp_servers": [{"name": "s"}], "betas": [MCP]}
    assert Talk().send(**servers).status == Talk().send(path=COUNT).status == Talk("bedrock").send().status == 200
    assert Talk().send(path=COUNT, **servers).error.startswith("mcp_servers")
    assert "defer_loading" in Talk("bedrock").send(path=COUNT).error


@pytest.mark.parametrize(("name", "status"), [("$filter", 400), ("x" * 65, 400), ("", 400), ("a.b-c_1", 200)])
def test_top_level_property_names(name, status):
    odd = tool("b", input_schema={"type": "object", "properties": {name: {"properties": {"$inner": {}}}}})
    assert Talk().send(tools=[odd]).status == Talk().send(HI, system(define(odd))).status == status


def test_an_error_result_holds_only_text():
    picture = result(1, [{"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}])
    assert Talk().send(HI, assistant(use(1)), user(picture)).status == 200
    assert "must be type `text`" in Talk().send(HI, assistant(use(1)), user(picture | {"is_error": True})).error


@pytest.mark.parametrize(
    ("kind", "model", "status"), [("regex", "opus-4-6", 200), ("bm25", "opus-4-6", 400), ("bm25", "opus-5-6", 200)]
)
def test_invoke_model_searches_older_models_only_by_pattern(kind, model, status):
    search = {"type": f"tool_search_tool_{kind}_20251119", "name": f"tool_search_tool_{kind}"}
    assert Talk("bedrock-invoke").send(tools=[search], model=f"claude-{model}").status == status


def test_invoke_model_takes_betas_in_the_body_alone():
    invoke = {"path": "/model/claude-opus-5-6/invoke", "anthropic_version": "bedrock-2023-05-31", "cache_control": None}
    api, messages = Talk("bedrock-invoke"), [HI, system(output_config={"effort": "low"})]
    assert api.send(*messages, betas=[EFFORT], **invoke).status == 400
    assert api.send(*messages, betas=[], anthropic_beta=[EFFORT], **invoke).status == 200
