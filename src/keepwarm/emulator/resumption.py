"""Resuming a turn that stopped at a limit. The token is a digest of the request that the resumption must repeat."""

from keepwarm.api.prompt import Json, blocks_of, digest_of
from keepwarm.emulator.call import ApiError, Submission

_PREFIX = "resume_"


def stop_details(call: Submission, stop_reason: str) -> Json | None:
    if stop_reason in ("max_tokens", "pause_turn") and _option(call).get("type") == "enabled":
        return {"type": stop_reason, "resumption": {"type": "available", "token": _token(call)}}
    return None


def is_resumption(call: Submission) -> bool:
    """Raises ApiError if it does not repeat the paused request."""
    token = _option(call).get("token")
    if token is None:
        return False
    if not str(token).startswith(_PREFIX):
        if call.rules.accepts_foreign_signatures:
            return True
        raise ApiError("resumption.token: the token is not valid", "resumption_token_invalid")
    if token != _token(call):
        raise ApiError("The request differs from the one that was paused.", "resumption_request_changed")
    return True


def _option(call: Submission) -> Json:
    option = call.request.get("resumption")
    return option if isinstance(option, dict) else {}


def _token(call: Submission) -> str:
    request, messages = call.request, call.request["messages"]
    before = messages[:-1] if messages[-1]["role"] == "assistant" else messages
    parts = [request.get("tools"), request.get("system"), *(message["content"] for message in before)]
    unmarked = [[{**block, "cache_control": None} for block in blocks_of(part)] for part in parts]
    return _PREFIX + digest_of((request["model"], unmarked)).hex()
