"""Conversations that the server holds, so that a client sends only its new messages."""

from msgspec import Struct

from keepwarm.api.prompt import Json, blocks_of, digest_of, unmarked
from keepwarm.emulator.call import ApiError, Submission

_LIFETIME_SECONDS = 300
_MOST_THREADS = 10_000
_FIXED = ("model", "tool_choice", "thinking", "mcp_servers", "context_management", "output_config", "cache_control")


class _Held(Struct):
    request: Json | None  # with the reply appended; None once continued
    fingerprint: dict[str, bytes]
    expires: float


def _fingerprint(call: Submission) -> dict[str, bytes]:
    fixed = {name: call.request.get(name) for name in _FIXED}
    fixed |= {"fallbacks": bool(call.request.get("fallbacks")), "anthropic-beta": sorted(call.betas)}
    return {name: digest_of(value) for name, value in fixed.items()}


class Threads:
    """One workspace's threads, by the id of their last reply."""

    def __init__(self) -> None:
        self._held: dict[str, _Held] = {}

    def expand(self, call: Submission, now: float) -> Json:
        """The whole request that a thread request stands for."""
        request = call.request
        if not call.has_beta("message-threads"):
            raise ApiError("thread: Extra inputs are not permitted")
        edits = (request.get("context_management") or {}).get("edits") or ()
        edits_context = any(edit.get("keep") not in ("all", {"type": "all"}) for edit in edits)
        is_ordinary_turn = not (call.batch or call.counts or request.get("compaction"))
        if not call.profile.can.threads or not is_ordinary_turn or edits_context:
            raise ApiError("thread: this request cannot be part of a thread", "thread_unsupported_request")
        if request["thread"]["type"] == "create":
            return request
        for name in ("system", "tools"):
            if name in request:
                raise ApiError(f"{name}: not permitted when continuing a thread")
        held = self._open(request, now)
        assert held.request is not None
        if changed := [name for name, value in _fingerprint(call).items() if value != held.fingerprint[name]]:
            raise ApiError(f"thread: {', '.join(changed)} cannot change in a thread", "thread_fingerprint_mismatch")
        return {**request, **held.request, "messages": held.request["messages"] + request["messages"]}

    def hold(self, call: Submission, reply: Json, now: float) -> None:
        request = call.request
        if request["thread"]["type"] == "continue":
            self._open(request, now).request = None
        messages = [
            {**message, "content": [unmarked(block) for block in blocks_of(message["content"])]}
            for message in request["messages"]
        ]
        if reply["content"]:
            messages.append({"role": "assistant", "content": reply["content"]})
        kept = {"system": request.get("system"), "tools": request.get("tools"), "messages": messages}
        self._held[reply["id"]] = _Held(kept, _fingerprint(call), now + _LIFETIME_SECONDS)
        if len(self._held) > _MOST_THREADS:
            del self._held[next(iter(self._held))]

    def _open(self, request: Json, now: float) -> _Held:
        held = self._held.get(request["thread"].get("previous_message_id"))
        if held is None or now >= held.expires:
            raise ApiError("thread: no such thread, or it has expired", "thread_not_found", status=404)
        if held.request is None:
            raise ApiError("thread: this message has already been continued", "thread_already_continued")
        return held
