"""Writing a request whose tools keepwarm defers."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Raw

from keepwarm.api.codec import decode, encode, fields_of, restore_surrogates, with_field, with_marker
from keepwarm.api.messages import blocks_of
from keepwarm.api.profiles import Platform
from keepwarm.api.request import Request
from keepwarm.api.tools import SEARCH_NAMES, Tool
from keepwarm.features.preface import Additions


def search_tool(platform: Platform) -> bytes:
    name = SEARCH_NAMES[0 if platform.bm25_search else 1]
    return encode({"type": f"{name}_20251119", "name": name})


def can_be_deferred(tool: Tool) -> bool:
    """Nothing says that code which the model writes can find a tool that it is to call."""
    return tool.is_custom and b'"allowed_callers"' not in tool.definition


def deferred_definition(tool: Tool) -> bytes:
    if b'"defer_loading"' in tool.definition:
        return tool.with_deferral(True).definition
    return tool.definition[:-1] + b',"defer_loading":true}'


def text_block(text: str) -> bytes:
    return encode({"type": "text", "text": text})


def write_deferred(request: Request, tools: bytes, listing: str, additions: Mapping[int, Additions]) -> bytes:
    """`tools` has no markers. The client's first goes on the listing, which ends what stands for its tools."""
    control = next((control for _, control in request.tools.markers), None)
    system = request.system_with_first(with_marker(text_block(listing), control))
    fields = request.fields | {"tools": Raw(tools), "system": system}
    if additions:
        changed = {index: _with_additions(request.history[index], added) for index, added in additions.items()}
        fields["messages"] = request.history.spliced(changed)
    return restore_surrogates(encode(fields))


def _with_additions(source: Raw, added: Additions) -> Raw:
    blocks = blocks_of(source)
    if added.in_last_result:
        result = blocks[-1]
        content = blocks_of(result) if decode(fields_of(result).get("content", b"null")) else []
        blocks[-1] = Raw(with_field(result, "content", [*content, Raw(added.in_last_result)]))
    for index, block in reversed(added.blocks):
        blocks.insert(index, Raw(block))
    return Raw(with_field(source, "content", blocks))


def tool_list(definitions: Iterable[bytes]) -> bytes:
    return b"[%b]" % b",".join(definitions)


def turn_blocks(request: Request, indexes: Sequence[int]) -> list[list[Raw]]:
    return [blocks_of(request.history[index]) if request.messages[index].blocks else [] for index in indexes]
