from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.search import SETS, read, recall
from keepwarm import ToolIndex
from keepwarm.search import SearchError
from tests.search.catalogue import TOOLS, arguments, tool

INDEX = ToolIndex(TOOLS)
SLACK = ["mcp__slack__list_channels", "mcp__slack__send_message"]


@pytest.mark.parametrize(
    ("query", "best"),
    [
        ("find symbol", "mcp__serena__find_symbol"),
        ("use find_symbol to see symbols that refer to it", "mcp__serena__find_symbol"),
        ("mcp__gmail__send_message", "mcp__gmail__send_message"),
        ("pull requests", "createPullRequest"),
        ("github", "createPullRequest"),
        ("html", "parseHTMLTable"),
        ("forecasting", "get_weather"),
        ("celsius", "get_weather"),
        ("key vault", "keyvault_secret_delete"),
        ("erase", "keyvault_secret_delete"),
        ("calc", "calculator"),
        ("Who am I?", "who_am_i"),
        ("turn off the lights", "lights_off"),
        ("turn on the lights", "lights_on"),
        ("我想买火车票", "tickets"),
        ("票", "tickets"),
        ("翻訳", "honyaku"),
        ("날씨", "nalssi"),
        ("मौसम", "mausam"),
        ("CAFE", "menu"),
        ("\uff37eather", "get_weather"),
        ("weather + forecast for +15551234", "get_weather"),
    ],
)
def test_best_match(query, best):
    assert INDEX.search(query, limit=1) == [best]


@pytest.mark.parametrize("query", ["", " ", "zzqx", "the of", "?!", "+", "+jira send", "select:", "股价", "mcp__jira"])
def test_no_match_is_empty(query):
    assert INDEX.search(query) == []


def test_name_outranks_description_which_outranks_arguments():
    tools = [
        tool("one", "Reads mail.", input_schema=arguments(invoice={})),
        tool("two", "Reads invoice.", input_schema=arguments(mail={})),
        tool("invoice_reader", "Reads mail.", input_schema=arguments(mail={})),
    ]
    assert ToolIndex(tools).search("invoice") == ["invoice_reader", "two", "one"]


def test_exact_word_outranks_its_stem():
    assert ToolIndex([tool("b", "Lists a key."), tool("c", "Lists keys.")]).search("keys") == ["c", "b"]


def test_ties_keep_the_catalogue_order():
    names = [f"t{number}" for number in range(40, 0, -1)]
    index = ToolIndex(tool(name, "Same text.") for name in names)
    assert index.search("text") == names[:5]
    assert index.search("text", limit=100) == names
    assert index.search("text", limit=0) == []


def test_select_gives_every_named_tool_in_order():
    names = [definition["name"] for definition in TOOLS][::-1]
    assert INDEX.search("select:" + ",".join(names)) == names
    assert INDEX.search(" Select: menu, unknown, Find_Symbol, menu") == ["menu", "mcp__serena__find_symbol"]


def test_select_does_not_guess_between_tools():
    assert INDEX.search("select:send_message") == []
    assert ToolIndex([tool("a_b"), tool("aB")]).search("select:aB") == ["aB"]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("+slack send", SLACK[::-1]),
        ("send +Slack", SLACK[::-1]),
        ("+slack +list", SLACK[:1]),
        ("+github", ["createPullRequest"]),
        ("+vault", ["keyvault_secret_delete"]),
        ("+test", []),
        ("mcp__slack__send", SLACK[::-1]),
    ],
)
def test_required_terms_look_in_name_and_server(query, found):
    assert INDEX.search(query) == found


def test_server_prefix_lists_its_tools():
    index = ToolIndex([tool("mcp__slack-export__run"), tool("mcp__mcp-slack__run"), *TOOLS])
    assert index.search("mcp__slack") == SLACK


def test_long_required_term_leaves_the_ranking_to_the_other_words():
    server = "acme-internal-billing-platform"
    tools = [tool(f"mcp__{server}__about", f"{server} " * 9), tool(f"mcp__{server}__undo", "Issues a refund.")]
    assert ToolIndex(tools).search(f"+{server} refund")[0] == tools[1]["name"]


def test_schemas_are_read_at_any_depth_even_when_odd():
    schema = arguments(rows={"items": {"anyOf": [True, arguments(isbn={"description": 7})]}}, odd={"properties": []})
    schema["properties"]["again"] = schema
    assert ToolIndex([tool("b", input_schema=schema), tool("c", inputSchema=schema)]).search("isbn") == ["b", "c"]


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        (None, "list of tool definitions"),
        (tool("a"), "list of tool definitions"),
        (["a"], r"tools\[0\] is not a tool definition"),
        ([tool("a"), {}], r"tools\[1\].*name"),
        ([tool("a", 3)], "description"),
        ([tool(" ")], "empty name"),
        ([tool("a"), tool("a")], "repeats the name 'a'"),
    ],
)
def test_bad_catalogue(tools, message):
    with pytest.raises(SearchError, match=message):
        ToolIndex(tools)


@pytest.mark.parametrize(
    ("query", "limit", "message"),
    [(None, 5, "must be text"), ("a" * 20_001, 5, "Shorten"), ("a", -1, "limit"), ("a", "5", "limit")],
    ids=["type", "length", "negative limit", "limit type"],
)
def test_bad_query(query, limit, message):
    with pytest.raises(SearchError, match=message):
        INDEX.search(query, limit)


@given(st.dictionaries(st.text(min_size=1).filter(str.strip), st.text(), max_size=5), st.text())
def test_any_text_gives_distinct_known_names(descriptions, query):
    index = ToolIndex(tool(*pair) for pair in descriptions.items())
    for text in (query, "+" + query, *descriptions.values()):
        found = index.search(text)
        assert len(found) == len(descriptions.keys() & found)


def test_threads_share_an_index():
    queries = ["sending messages", "+slack list", "forecasts", "火车票"] * 100
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(INDEX.search, queries)) == list(map(INDEX.search, queries))


def test_recall_on_public_catalogues(shared_data):
    folders = [shared_data / "toolsearch" / name for name in SETS]
    figures = [recall(ToolIndex(read(folder / "tools.jsonl")), read(folder / "queries.jsonl")) for folder in folders]
    first, top_five = (sum(column) / len(SETS) for column in zip(*figures, strict=True))
    assert first >= 54
    assert top_five >= 71
