"""Which tools the model is offered, followed through a request, and the API's refusals over them."""

import re
from collections.abc import Mapping

import msgspec

from keepwarm.api.limits import MAX_ADDED_TOOL_BYTES, MAX_ADDED_TOOLS
from keepwarm.api.prompt import TOOL_CHANGE_KINDS, Json, blocks_of, is_deferred, loaded_names, tool_key, unmarked
from keepwarm.emulator.call import ApiError, Submission
from keepwarm.emulator.strict import check_strict
from keepwarm.emulator.turns import WAIT_TOOL

_VERSION = re.compile(r"_\d{8}$")
_LIMIT_CODE = "available_tools_limit_exceeded"


def _family(tool: Json) -> str:
    return _VERSION.sub("", tool.get("type") or "custom")


class OfferedTools:
    """The tools at the end of a request. `live` holds what each MCP server would list now."""

    def __init__(self, call: Submission, live: Mapping[str, list[Json]]) -> None:
        self._call, self._live = call, live
        self._servers = {server["name"] for server in call.request.get("mcp_servers") or ()}
        self.pins_listings = call.profile.platform.mcp_listing_pinning and call.has_beta("mcp-client", "2026-09-15")
        self._pinned: dict[str, list[Json]] = {}
        self.listings = dict(live)
        self.declared: dict[str, Json] = {}
        self._declare(call.request.get("tools") or [])
        self._restart()
        self._follow(call.request["messages"])
        self._check_choice()
        check_strict(call, self._known.values())

    @property
    def fetched(self) -> dict[str, list[Json]]:
        """The listings that this request has to fetch, because nothing in it pins them."""
        unpinned = [
            tool["mcp_server_name"]
            for name, tool in self._known.items()
            if tool.get("type") == "mcp_toolset" and tool.get("tools") is None and name not in self._removed
        ]
        return {server: self._live.get(server, []) for server in unpinned if server not in self._pinned}

    def net_changes(self) -> list[Json]:
        """The blocks that take `tools` to what tool changes have made of it."""
        changes = []
        for name in self._changed:
            declared, tool = self.declared.get(name), self.tools.get(name)
            reference = {"type": "tool_reference", "name": name}
            if name.startswith("mcp:"):
                reference = {"type": "mcp_toolset_reference", "server_name": name[4:]}
            if tool is None:
                if declared and not is_deferred(declared):
                    changes.append({"type": "tool_removal", "tool": reference})
            elif tool != declared:
                changes.append({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}})
            elif is_deferred(tool):
                changes.append({"type": "tool_addition", "tool": reference})
        return changes

    def _declare(self, tools: list[Json]) -> None:
        for index, tool in enumerate(tools):
            self._check_definition(tool, f"tools.{index}")
            self.declared[tool_key(tool)] = unmarked(tool)
        if len(self.declared) < len(tools):
            raise ApiError("tools: Tool names must be unique.")
        deferred = sum(map(is_deferred, tools))
        if deferred and deferred == len(tools):
            raise ApiError("At least one tool must have defer_loading=false. All tools cannot be deferred.")
        if deferred > MAX_ADDED_TOOLS:
            raise ApiError(f"tools: at most {MAX_ADDED_TOOLS} deferred tools may be available", _LIMIT_CODE)
        if deferred and self._call.profile.known and not self._call.profile.can.tool_search:
            raise ApiError("tools: defer_loading is not supported on this model")

    def _check_definition(self, tool: Json, path: str) -> None:
        profile, kind = self._call.profile, tool.get("type") or "custom"
        if self._call.counts and is_deferred(tool) and not profile.platform.counts_deferred_tools:
            raise ApiError(f"{path}.{kind}.defer_loading: Extra inputs are not permitted")
        if kind == WAIT_TOOL and tool.get("defer_loading") is not None:
            raise ApiError(f"{path}.{kind}.defer_loading: Extra inputs are not permitted")
        cannot_search = profile.known and not profile.can.tool_search
        takes_bm25 = profile.platform.bm25_search or profile.model_id in profile.platform.bm25_models
        lacks_bm25 = kind.startswith("tool_search_tool_bm25") and not takes_bm25
        if kind.startswith("tool_search_tool") and (cannot_search or lacks_bm25):
            raise ApiError(f"{path}: tool type '{kind}' is not supported for this model on this platform")
        if tool.get("cache_control") and is_deferred(tool):
            raise ApiError(
                f"{path}: Tool '{tool_key(tool)}' cannot have both defer_loading=true and cache_control set. "
                "Tools with defer_loading cannot use prompt caching."
            )
        if tool.get("type") == "mcp_toolset":
            if tool["mcp_server_name"] not in self._servers:
                raise ApiError(f"{path}: MCP server '{tool['mcp_server_name']}' is not in mcp_servers")
            if tool.get("tools") is not None and not self.pins_listings:
                raise ApiError(f"{path}.mcp_toolset.tools: Extra inputs are not permitted")

    def _restart(self) -> None:
        self.tools = {name: tool for name, tool in self.declared.items() if not is_deferred(tool)}
        self._known = dict(self.declared)
        self._removed: set[str] = set()
        self._changed: dict[str, None] = {}  # a set that keeps its order
        self._inline_bytes: dict[str, int] = {}

    def _follow(self, messages: list[Json]) -> None:
        for index, message in enumerate(messages):
            for place, block in enumerate(blocks_of(message["content"])):
                kind = block["type"]
                if kind in TOOL_CHANGE_KINDS:
                    self._change(block, f"messages.{index}.content.{place}")
                elif kind in ("tool_result", "tool_search_tool_result"):
                    self._load(block)
                elif kind == "compaction" and block.get("content") is not None:
                    self._restart()
                    for number, change in enumerate(block.get("tool_changes") or ()):
                        self._change(change, f"messages.{index}.content.{place}.tool_changes.{number}")
                elif kind == "mcp_tool_listing":
                    if not self.pins_listings:
                        raise ApiError(
                            f"messages.{index}.content.{place}: this block requires mcp-client-2026-09-15 or later"
                        )
                    self._pinned[block["mcp_server_name"]] = self.listings[block["mcp_server_name"]] = block["tools"]
            if message["role"] == "system":
                self._check_size(f"messages.{index}")

    def _load(self, result: Json) -> None:
        names = loaded_names(result)
        if names and result["type"] == "tool_result" and len(names) < len(result["content"]):
            raise ApiError("Tool definitions/code execution functions cannot be mixed with other content")
        for name in names:
            if name not in self.declared:
                if not any(name == tool.get("name") for listing in self.listings.values() for tool in listing):
                    raise ApiError(f"Tool reference '{name}' not found in available tools")
            elif name not in self._removed or self._call.rules.search_reoffers_removed:
                self.tools[name] = self._known[name]

    def _change(self, block: Json, path: str) -> None:
        call, target = self._call, block["tool"]
        inline = call.profile.can.inline_tool_definitions and call.has_beta("inline-tools")
        if not (inline or call.has_beta("mid-conversation-tool-changes")):
            raise ApiError(
                f"{path}: Input tag '{block['type']}' requires a tool-change beta that this platform supports: "
                "mid-conversation-tool-changes-2026-07-01, or inline-tools-2026-09-15 where definitions may be inline"
            )
        if target["type"] == "tool_definition":
            if not inline:
                raise ApiError(
                    f"{path}.tool: Input tag 'tool_definition' requires the inline-tools-2026-09-15 beta, "
                    "on a model and platform that support it"
                )
            self._define(block, target["definition"], path)
            return
        name, adding = tool_key(target), block["type"] == "tool_addition"
        if name not in self._known:
            raise ApiError(
                f"{path}: tool_addition/tool_removal references unknown tool '{name}'", "tool_reference_unresolved"
            )
        self._changed[name] = None
        if target["type"] == "mcp_tool_reference":
            toolset = self.tools.get(name) or {**self._known[name], "default_config": {"enabled": False}}
            configs = {**(toolset.get("configs") or {}), target.get("name", ""): {"enabled": adding}}
            if adding or name in self.tools:
                self.tools[name] = {**toolset, "configs": configs}
        elif adding:
            self.tools[name] = self._known[name]
            self._removed.discard(name)
        else:
            self.tools.pop(name, None)
            self._removed.add(name)

    def _define(self, block: Json, tool: Json, path: str) -> None:
        name, kind = tool_key(tool), tool.get("type") or "custom"
        marker = block.get("cache_control")
        if marker and tool.get("cache_control"):
            raise ApiError(f"{path}: cache_control may be set on the block or on its definition, not on both")
        self._check_definition({**tool, "cache_control": marker} if marker else tool, path)
        if kind.startswith(self._call.rules.not_inline):
            raise ApiError(f"{path}: a tool of type '{kind}' cannot be defined inline; declare it in `tools`")
        if kind == "mcp_toolset" and not self._call.has_beta("mcp-client", "2026-09-15"):
            raise ApiError(f"{path}: an inline mcp_toolset requires mcp-client-2026-09-15 or later")
        if name in self._known and _family(self._known[name]) != _family(tool):
            raise ApiError(f"{path}: the name '{name}' is held by another kind of tool", "tool_name_conflict")
        self._known[name] = unmarked(tool)
        self._inline_bytes[name] = len(msgspec.json.encode(tool))
        self._changed[name] = None
        self._removed.discard(name)
        if is_deferred(tool):
            self.tools.pop(name, None)
        else:
            self.tools[name] = self._known[name]

    def _check_size(self, path: str) -> None:
        sizes = [size for name, size in self._inline_bytes.items() if name not in self._removed]
        if len(sizes) > MAX_ADDED_TOOLS or sum(sizes) > MAX_ADDED_TOOL_BYTES:
            raise ApiError(
                f"{path}: tools defined in messages exceed {MAX_ADDED_TOOLS} tools or {MAX_ADDED_TOOL_BYTES} bytes",
                _LIMIT_CODE,
            )

    def _check_choice(self) -> None:
        choice = self._call.request.get("tool_choice") or {}
        name = choice.get("name")
        # Nothing promises that a tool which is inline, or no longer on offer, can be forced.
        if choice.get("type") == "tool" and not (name in self.declared and name in self.tools):
            raise ApiError(f"tool_choice: Tool '{name}' not found in provided tools")
        if choice.get("type") == "any" and not self.tools:
            raise ApiError("tool_choice: type 'any' may only be specified while providing tools")
