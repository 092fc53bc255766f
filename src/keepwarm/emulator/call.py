"""One request on its way through the emulator, its refusal, and its entry in the log."""

import secrets
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field

from keepwarm.api.profiles import Profile
from keepwarm.api.prompt import Json
from keepwarm.api.usage import Usage
from keepwarm.emulator.rules import Rules
from keepwarm.emulator.transcript import Passage

_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class ApiError(Exception):
    """An answer other than 200. It never leaves the emulator as an exception."""

    def __init__(
        self, message: str, code: str | None = None, *, status: int = 400, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.code, self.status, self.headers = message, code, status, headers or {}

    def envelope(self) -> Json:
        kind = _ERROR_TYPES.get(self.status, "api_error" if self.status >= 500 else "invalid_request_error")
        details = {"details": {"error_code": self.code}} if self.code else {}
        return {"type": "error", "error": {"type": kind, "message": self.message, **details}}


class Submission(Struct):
    """A well-formed request in the Claude API's shape, with any thread's history filled in."""

    request: Json
    betas: frozenset[str]
    profile: Profile
    rules: Rules
    batch: bool = False
    organization: bytes = b""  # a digest, and empty while all keys belong to one

    @property
    def counts(self) -> bool:
        """Whether this is a request to count tokens."""
        return self.request.get("max_tokens") is None

    def has_beta(self, name: str, since: str = "") -> bool:
        """Whether some version of a beta was sent, or with `since`, that date's or a later one."""
        return any(beta[:-11] == name and beta[-10:] >= since for beta in self.betas)


class Exchange(Struct):
    """One entry of `Emulator.requests`."""

    method: str
    path: str
    headers: dict[str, str]  # names in lower case
    raw: bytes  # after decompression
    body: Any = None
    betas: frozenset[str] = frozenset()
    status: int = 200
    error: str | None = None
    usage: Usage | None = None  # the sum of `passes`
    passes: list[Usage] = field(default_factory=list)  # one, and one more after each round of server tools
    reply: Json | None = None
    offered: dict[str, Json] = field(default_factory=dict)
    effort: str | None = None
    system_text: str = ""  # the top-level prompt as the model reads it
    passages: list[Passage] = field(default_factory=list)  # the text of the messages, likewise


def new_id(prefix: str) -> str:
    """Unique across emulators, since a gateway tells conversations apart by their ids."""
    return f"{prefix}_{secrets.token_hex(12)}"
