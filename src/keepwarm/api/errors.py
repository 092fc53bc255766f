"""The API's errors: their envelope, and what their words are about."""

import re
from typing import NamedTuple

from msgspec import DecodeError

from keepwarm.api.codec import decode, encode
from keepwarm.api.tools import PLACEHOLDER

REFUSALS = (400, 413)  # the statuses that a rewrite can cause
THREADS_ARE_OFF = "thread_unsupported_request"  # On this code the SDK resends the whole history.

_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    408: "timeout_error",
    413: "request_too_large",
    503: "overloaded_error",
    504: "timeout_error",
}
_STALE_THINKING = "The block is bound to a different conversation"
_SYSTEM_ROLE = r"role .{0,3}system|system.{0,3} (?:role|message|content)|messages\.\d+\.role|Unexpected role"
_FEATURES = {
    "tools": re.compile(
        rf"tool_addition|tool_removal|tool_definition|tool_reference|defer|{PLACEHOLDER.name}|inline.tool"
        rf"|tool.changes|{_SYSTEM_ROLE}",
        re.IGNORECASE,
    ),
    "text": re.compile(_SYSTEM_ROLE, re.IGNORECASE),
    "effort": re.compile(rf"messages\.\d+\.output_config|output-config|per-(?:turn|message)|{_SYSTEM_ROLE}"),
    "defer": re.compile("tool_search|defer"),
    "turn-scoped": re.compile(rf"clear.at|turn-scoped|{_SYSTEM_ROLE}"),
    "markers": re.compile(r"cach(?:e|ing)|ephemeral|\bttl\b", re.IGNORECASE),
}
# These are the words in which an upstream says that it lacks a feature, whatever the conversation.
_UNSUPPORTED = re.compile(
    r"not (?:supported|permitted|allowed|available|enabled)|unsupported|does not (?:support|match any)|unrecognized"
    r"|unexpected (?:value|role)|input should be|invalid beta|unknown (?:beta|field|role)|requires|disabled|turned off",
    re.IGNORECASE,
)
_ABOUT_THE_WHOLE = re.compile(
    r"too (?:long|large|many|complex)|context (?:window|limit)|limit_exceeded|name.conflict|unresolved|unknown tool"
    r"|not found in|mcp_|strict|schema|compaction|must (?:follow|precede)|paus",
    re.IGNORECASE,
)
# These are about the account, or about something that the upstream could not reach. Many of them pass.
_FROM_ELSEWHERE = re.compile(
    r"MCP[ _]server|connect(?:ion|ing)|timed? ?out|temporar|try again later|(?:download|fetch)(?:ing)? |robots\.txt"
    r"|credit balance|(?:usage|spend) limit|organization has been|content filter",
    re.IGNORECASE,
)
_TOPICS = {
    "refused_thinking": re.compile(_STALE_THINKING),
    "refused_signature": re.compile(r"`(?:redacted_)?thinking` (?:block|or)|thinking blocks?\b|thinking\.signature"),
    "refused_markers": re.compile("cache_control"),
    "refused_references": re.compile(r"tool.reference|references unknown tool", re.IGNORECASE),
}
_PROMPT_FIELDS = ("messages", "tools", "system", "mcp_servers", "cache_control", "tool_choice", "anthropic_beta")
_PATH = re.compile(r"([a-z_]+)(?:\.(\d+))?[\w.]*:")


class Complaint(NamedTuple):
    """What a 400 or a 413 says is wrong."""

    words: str
    stale_thinking: bool
    about_a_parameter: bool  # It names a field that is no part of the prompt.
    from_elsewhere: bool  # The prompt is not at fault, as when an MCP server cannot be reached.
    about_the_whole: bool  # It depends on all that the request holds, such as its size.
    features: set[str]
    says_unsupported: bool
    message: int | None  # the index of the message that it names

    @property
    def has_another_cause(self) -> bool:
        """It names a cause, and none of the things that keepwarm adds."""
        return (self.about_a_parameter or self.from_elsewhere) and "markers" not in self.features

    @property
    def topic(self) -> str | None:
        """Which of the things that come with caching and changing a prompt it is about, if any."""
        return next((topic for topic, pattern in _TOPICS.items() if pattern.search(self.words)), None)


def read_complaint(status: int, body: bytes) -> Complaint:
    try:
        document = decode(body)
        error = document.get("error", document)  # Bedrock has no envelope.
        words = f"{error.get('message', '')} {(error.get('details') or {}).get('error_code', '')}"
    except (DecodeError, AttributeError, RecursionError):
        words = body[:2000].decode(errors="replace")
    path = _PATH.match(words)
    return Complaint(
        words,
        stale_thinking=_STALE_THINKING in words,
        about_a_parameter=bool(path and path[1] not in _PROMPT_FIELDS),
        from_elsewhere=_STALE_THINKING not in words and bool(_FROM_ELSEWHERE.search(words)),
        about_the_whole=status == 413 or bool(_ABOUT_THE_WHOLE.search(words)),
        features={name for name, pattern in _FEATURES.items() if pattern.search(words)},
        says_unsupported=bool(_UNSUPPORTED.search(words)),
        message=int(path[2]) if path and path[1] == "messages" and path[2] else None,
    )


def error_body(status: int, message: str, code: str | None = None) -> bytes:
    error = {"type": _TYPES.get(status, "api_error"), "message": message}
    return encode({"type": "error", "error": error | ({"details": {"error_code": code}} if code else {})})
