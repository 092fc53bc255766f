"""The search that a model would have had to make, had the tools that it called been deferred."""

from secrets import token_hex
from typing import NamedTuple

from keepwarm.api.prompt import Json, blocks_of, is_deferred, loaded_names
from keepwarm.api.tools import SEARCH_NAMES

_RESULTS = 3  # A search loads from one to five tools, unless the model asks for more.


class Search(NamedTuple):
    blocks: list[Json]  # that open the reply
    request: Json  # the prompt that the model reads after them


def search_before(said: list[Json], request: Json) -> Search | None:
    """None if the reply `said` calls only tools that `request` has loaded."""
    tools = request.get("tools") or []
    searcher = next((tool["name"] for tool in tools if tool.get("name") in SEARCH_NAMES), None)
    if searcher is None:
        return None
    history = (block for message in request["messages"] for block in blocks_of(message["content"]))
    loaded = {name for block in history for name in loaded_names(block)}
    unloaded = [tool["name"] for tool in tools if is_deferred(tool) and tool["name"] not in loaded]
    called = [block["name"] for block in said if block["type"] == "tool_use" and block["name"] in unloaded]
    if not called:
        return None
    found = [*dict.fromkeys([*called, *unloaded])][: max(_RESULTS, len(called))]
    call = {
        "type": "server_tool_use",
        "id": f"srvtoolu_{token_hex(12)}",
        "name": searcher,
        "input": {"query": called[0]},
    }
    references = [{"type": "tool_reference", "tool_name": name} for name in found]
    content = {"type": "tool_search_tool_search_result", "tool_references": references}
    blocks: list[Json] = [call, {"type": "tool_search_tool_result", "tool_use_id": call["id"], "content": content}]
    # The server marks the end of what it added.
    marked = [call, blocks[1] | {"cache_control": {"type": "ephemeral"}}]
    return Search(blocks, request | {"messages": [*request["messages"], {"role": "assistant", "content": marked}]})
