"""The order of turns: tool calls and their results, where system messages may stand, and the effort in force."""

from itertools import groupby

from keepwarm.api.prompt import TOOL_CHANGE_KINDS, Json, blocks_of, effort_of, has_new_input
from keepwarm.emulator.call import ApiError, Submission
from keepwarm.emulator.parameters import EXTRA
from keepwarm.emulator.resumption import is_resumption

WAIT_TOOL = "wait_20261101"
_DIRECTIVE_HINT = "; the directive-only form (content: [] with output_config) is accepted at any position"
_TURN_SCOPED = " (clear_at: 'next_user_message')"
_NOT_IF_TURN_SCOPED = f"is not permitted on a turn-scoped system message{_TURN_SCOPED}"
_SERVER_CALLS = ("server_tool_use", "mcp_tool_use")


class _Turn:
    """Adjacent messages of one role, which the API judges as one."""

    def __init__(self, role: str, indexes: list[int], messages: list[Json]) -> None:
        self.role, self.first, self.last = role, indexes[0], indexes[-1]
        self.blocks = [block for index in indexes for block in blocks_of(messages[index]["content"])]
        self.ending = self.blocks[-1]["type"] if self.blocks else ""


def check_turns(call: Submission) -> None:
    messages = call.request["messages"]
    for index, message in enumerate(messages):
        if message["role"] == "system":
            _check_system_message(call, message, f"messages.{index}")
        else:
            _check_message(message, f"messages.{index}", final=index == len(messages) - 1)

    turns = _turns(messages, list(range(len(messages))))
    if any(turn.role == "system" for turn in turns):
        _check_placement(turns)
        turns = _turns(messages, [i for i, message in enumerate(messages) if message["role"] != "system"])
    if not turns:
        raise ApiError("messages: at least one user message is required")
    _check_pairing(turns, async_tools=_declares_wait(call.request))

    last = turns[-1]
    resumes = (
        is_resumption(call) or last.ending.endswith("_tool_result") or last.ending in (*_SERVER_CALLS, "compaction")
    )
    generates = not call.counts and not call.request.get("compaction")
    is_prefill = last.role == "assistant" and generates and not resumes
    if is_prefill and call.profile.known and not call.profile.model.prefill:
        raise ApiError(
            "This model does not support assistant message prefill. The conversation must end with a user message."
        )


def _declares_wait(request: Json) -> bool:
    blocks = (block for message in request["messages"] for block in blocks_of(message["content"]))
    inline = [block["tool"].get("definition") or {} for block in blocks if block["type"] == "tool_addition"]
    return any(tool.get("type") == WAIT_TOOL for tool in [*(request.get("tools") or ()), *inline])


def _turns(messages: list[Json], indexes: list[int]) -> list[_Turn]:
    return [_Turn(role, list(group), messages) for role, group in groupby(indexes, lambda i: messages[i]["role"])]


def _check_message(message: Json, path: str, *, final: bool) -> None:
    if message.get("clear_at") is not None:
        raise ApiError(f"{path}.clear_at: clear_at is only permitted on role 'system' messages")
    if message.get("output_config") is not None:
        raise ApiError(f"{path}.output_config: {EXTRA}")
    if not message["content"] and not (final and message["role"] == "assistant"):
        raise ApiError(
            f"{path}: all messages must have non-empty content except for the optional final assistant message"
        )
    for block in blocks_of(message["content"]):
        kind = block["type"]
        if kind == "text" and not block["text"]:
            raise ApiError("messages: text content blocks must be non-empty")
        if kind in TOOL_CHANGE_KINDS:
            raise ApiError(f"{path}: {kind} blocks are only permitted in role 'system' messages")
        if kind == ("tool_use" if message["role"] == "user" else "tool_result"):
            raise ApiError(f"{path}: `{kind}` blocks cannot be in `{message['role']}` messages")


def _check_system_message(call: Submission, message: Json, path: str) -> None:
    can = call.profile.can
    blocks = blocks_of(message["content"])
    kinds = {block["type"] for block in blocks}
    directive = message.get("output_config")
    if not can.system_messages and not call.profile.model.ignores_system_messages:
        if kinds & TOOL_CHANGE_KINDS:
            raise ApiError(f"{path}: a tool change requires a model that supports mid-conversation system content")
        raise ApiError("role 'system' is not supported on this model")
    if kinds & TOOL_CHANGE_KINDS and not (can.tool_changes_by_reference or can.inline_tool_definitions):
        raise ApiError("tool_addition/tool_removal is not supported on this model")
    if not blocks and not directive:
        raise ApiError(f"{path}: system content must contain at least one block")
    if kinds - TOOL_CHANGE_KINDS - {"text"}:
        raise ApiError(f"{path}: role 'system' supports text, tool_addition, and tool_removal blocks only")
    if any(block["type"] == "text" and not block["text"] for block in blocks):
        raise ApiError("messages: text content blocks must be non-empty")
    if directive:
        # Claude Code asks for per-message effort under a beta of its own.
        if not (call.has_beta("mid-conversation-output-config") or call.has_beta("per-turn-control")):
            raise ApiError(f"{path}.output_config: {EXTRA}")
        if not can.per_message_effort:
            raise ApiError("output_config.effort requires a model that supports per-turn effort; this model does not")
    if message.get("clear_at") is not None:
        _check_clear_at(call, message, path)


def _check_clear_at(call: Submission, message: Json, path: str) -> None:
    can, clear_at = call.profile.can, message["clear_at"]
    if not (can.turn_scoped_system and call.has_beta("mid-conversation-system-clear-at")):
        raise ApiError(f"{path}.clear_at: {EXTRA}")
    if clear_at not in ("next_user_message", "never"):
        raise ApiError(f"{path}.clear_at: Input should be 'next_user_message' or 'never'")
    if clear_at == "never":
        return
    blocks = blocks_of(message["content"])
    if any(block["type"] != "text" for block in blocks):
        raise ApiError(f"{path}: a turn-scoped system message supports text blocks only{_TURN_SCOPED}")
    if message.get("output_config"):
        raise ApiError(f"{path}: output_config {_NOT_IF_TURN_SCOPED}")
    for place, block in enumerate(blocks):
        if block.get("cache_control"):
            raise ApiError(f"{path}.content.{place}: cache_control {_NOT_IF_TURN_SCOPED}")


def _check_placement(turns: list[_Turn]) -> None:
    unanswered = 0  # A call that runs client tools stays open for as many turns as it needs.
    for place, turn in enumerate(turns):
        if turn.role == "assistant":
            unanswered = _open_calls_after(turn, unanswered)
        if turn.role != "system" or not turn.blocks:
            continue
        if place == 0:
            raise ApiError(
                "messages.0: use the top-level 'system' parameter for the initial system prompt" + _DIRECTIVE_HINT
            )
        before = turns[place - 1]
        if before.role == "assistant" and not before.ending.endswith("_tool_result"):
            raise ApiError(
                f"messages.{turn.first}: role 'system' must follow a 'user' message or an 'assistant' message "
                f"ending in a server tool result{_DIRECTIVE_HINT}"
            )
        if place + 1 < len(turns) and turns[place + 1].role != "assistant":
            raise ApiError(
                f"messages.{turn.last}: role 'system' must precede an 'assistant' message or end the array"
                + _DIRECTIVE_HINT
            )
        kinds = {block["type"] for block in turn.blocks}
        if before.role == "assistant" and kinds & TOOL_CHANGE_KINDS:
            raise ApiError(
                f"messages.{turn.first}: tool_addition/tool_removal cannot directly follow a paused assistant turn; "
                "resume the turn first"
            )
        if unanswered and "text" in kinds:
            raise ApiError(f"messages.{turn.first}: system text cannot be added while a server tool call is unanswered")


def _open_calls_after(reply: _Turn, unanswered: int) -> int:
    for block in reply.blocks:
        if block["type"] in _SERVER_CALLS:
            unanswered += 1
        elif unanswered and block["type"].endswith("_tool_result"):
            unanswered -= 1
    return unanswered


def _check_pairing(turns: list[_Turn], *, async_tools: bool) -> None:
    called: set[str] = set()
    waiting: list[str] = []
    for place, turn in enumerate(turns):
        if turn.role == "assistant":
            waiting = [block["id"] for block in turn.blocks if block["type"] == "tool_use"]
            called.update(waiting)
            if len(set(waiting)) < len(waiting):
                raise ApiError(f"messages.{turn.first}: `tool_use` ids must be unique")
            continue
        results = [block["tool_use_id"] for block in turn.blocks if block["type"] == "tool_result"]
        if not async_tools and any(b["type"] == "tool_result" and b.get("status") == "running" for b in turn.blocks):
            raise ApiError(f"messages.{turn.first}: a running `tool_result` requires the {WAIT_TOOL} tool")
        for result in results:
            if result not in (called if async_tools else waiting):
                raise ApiError(
                    f"messages.{turn.first}: unexpected `tool_use_id` found in `tool_result` blocks: {result}. "
                    "Each `tool_result` block must have a corresponding `tool_use` block in the previous message."
                )
        if len(set(results)) < len(results) and not async_tools:
            raise ApiError(f"messages.{turn.first}: each tool_use must have a single result")
        leading = {block["tool_use_id"] for block in turn.blocks[: len(results)] if block["type"] == "tool_result"}
        if missing := [name for name in waiting if name not in leading]:
            raise ApiError(
                f"messages.{turns[place - 1].last}: `tool_use` ids were found without `tool_result` blocks immediately "
                f"after: {', '.join(missing)}. Each `tool_use` block must have a corresponding `tool_result` block in "
                "the next message."
            )


def governing_effort(call: Submission) -> str | None:
    """A directive governs from the new input just before it, or else from the next new input."""
    effort = upcoming = top_level = effort_of(call.request, call.profile)
    messages = call.request["messages"]
    if not any(message.get("output_config") for message in messages):
        return effort
    thinking_off = (call.request.get("thinking") or {}).get("type") == "disabled"
    after_input = False
    for index, message in enumerate(messages):
        if any(block["type"] == "compaction" and block.get("content") for block in blocks_of(message["content"])):
            effort = upcoming = top_level
        if message["role"] != "system":
            after_input = has_new_input(message)
        elif asked := (message.get("output_config") or {}).get("effort"):
            if thinking_off and asked != upcoming:
                raise ApiError(f"messages.{index}.output_config: effort cannot be changed while thinking is disabled")
            upcoming = asked
        if after_input:
            effort = upcoming
    return effort
