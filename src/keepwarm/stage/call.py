"""One incoming request, whichever way it came."""

import posixpath
import re
import secrets
from collections.abc import Mapping
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote

from keepwarm.api.dialect import Dialect
from keepwarm.api.errors import error_body
from keepwarm.api.profiles import TOOL_CHANGES_BETA
from keepwarm.labels import BadLabels, read_labels
from keepwarm.store.ledger import Row

Endpoint = Literal["messages", "count", "batch"]
SIDE_REQUEST_HEADER = "keepwarm-side-request"
USER_HEADER = "keepwarm-user"
CUSTOMER_HEADER = "anthropic-user-profile-id"
FLUSH_HEADER = "keepwarm-flush"
LABELS_HEADER = "keepwarm-labels"

_ENDPOINTS: dict[str, Endpoint] = {"": "messages", "/count_tokens": "count", "/batches": "batch"}
_MESSAGES_PATH = re.compile(r"/v1/messages(/count_tokens|/batches)?/?$")
_VERTEX_PATH = re.compile(r"/publishers/anthropic/models/([^/:]+):(?:streamRawPredict|rawPredict)$")
_VERTEX_PROJECT = re.compile(r"/projects/([^/]+)/locations/")
# The set of betas is part of the cache key, and these clients add one when their tools first change.
_LATE_BETAS = {"pydantic-ai/": (TOOL_CHANGES_BETA,)}


def endpoint_of(method: str, path: str) -> tuple[Endpoint, str | None] | None:
    """The endpoint, and the model if the path names it. None for a request that keepwarm has no business with."""
    if method.upper() != "POST":
        return None
    if found := _MESSAGES_PATH.search(path):
        return _ENDPOINTS[found[1] or ""], None
    if found := _VERTEX_PATH.search(path):
        return ("count", None) if found[1] == "count-tokens" else ("messages", unquote(found[1]))
    return None


@dataclass(slots=True)
class Call:
    body: bytes
    headers: Mapping[str, str]  # looked up in lower case, with repeated headers joined
    upstream: str
    platform: str
    endpoint: Endpoint = "messages"
    model: str | None = None  # if the path names it
    path: str = "/v1/messages"
    untouchable: str | None = None  # why the body must go as it came
    fallbacks: tuple[str, ...] = ()  # models that a later middleware may send this body to
    identity: str = ""  # stands for the credential where a client adds that later
    fixed_labels: Mapping[str, str] | None = None  # those of the caller's token, which outrank its own
    is_traced: bool = False  # the caller's SDK makes a span of its own, which counts the tokens
    dialect: Dialect | None = None  # the body's format, if it is not Messages
    is_streamed: bool = False  # if the path says so
    has_waited: bool = False  # for other workers to store the requests of an outage
    refreshes: Row | None = None  # the request whose cache entry keep-alive renews with this one
    new_conversation: str = field(default_factory=lambda: secrets.token_hex(8))  # its id, if it starts one
    context: Context = field(default_factory=copy_context)  # the caller's, which holds its current span

    @property
    def betas(self) -> tuple[str, ...]:
        header = self.headers.get("anthropic-beta")
        return tuple(filter(None, map(str.strip, header.split(",")))) if header else ()

    @property
    def is_on_a_subscription(self) -> bool:
        """The caller has logged in, as Claude Code does on a Claude plan, instead of sending an API key."""
        return any(beta.startswith("oauth-") for beta in self.betas)

    @property
    def credential(self) -> str:
        """Whose account it is. Clients send the same key under either header."""
        if account := self._account_in_url():
            return f"account {account}"
        bearer = self.headers.get("authorization", "").rpartition(" ")[2]
        keys = {self.headers.get("x-api-key", ""), self.headers.get("api-key", ""), bearer, self.identity}
        return " ".join([*sorted(keys - {""}), self.headers.get("anthropic-workspace-id", "")])

    def _account_in_url(self) -> str | None:
        """The upstream authorises each token for this account, so an hourly token changes nothing."""
        if self.platform in ("foundry", "foundry-azure"):
            return self.upstream
        if self.platform == "vertex":
            project = _VERTEX_PROJECT.search(self.upstream + posixpath.normpath(self.path))
            return project[1] if project else self.identity or None
        return None

    @property
    def user(self) -> str | None:
        return self.headers.get(USER_HEADER, "").strip() or None

    @property
    def customer(self) -> str | None:
        """The end customer, whom the API can bill for the request."""
        return self.headers.get(CUSTOMER_HEADER, "").strip() or None

    def labels(self, defaults: dict[str, str]) -> dict[str, str]:
        header = self.headers.get(LABELS_HEADER)
        try:
            labels = defaults | read_labels(header) if header else defaults
        except BadLabels as error:
            raise Refusal(400, f"in {LABELS_HEADER}, {error}. Write it as team=pay,app=support.") from error
        return {**labels, **self.fixed_labels} if self.fixed_labels else labels

    @property
    def late_betas(self) -> tuple[str, ...]:
        agent = self.headers.get("user-agent", "")
        return next((betas for name, betas in _LATE_BETAS.items() if name in agent), ())

    @property
    def is_side_request(self) -> bool:
        return self._is_set(SIDE_REQUEST_HEADER)

    @property
    def flushes(self) -> bool:
        return self._is_set(FLUSH_HEADER)

    def _is_set(self, header: str) -> bool:
        return self.headers.get(header, "0").lower() not in ("0", "false", "no", "")


class Refusal(Exception):
    """keepwarm answers by itself, in the API's error shape."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = error_body(status, f"keepwarm: {message}", code)
        self.headers = {"content-type": "application/json"}
        if status == 503:
            self.headers |= {"x-should-retry": "true", "retry-after": "1"}
