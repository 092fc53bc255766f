"""Where a replay's requests go: the emulator, or an upstream that the user named."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

import httpx2
from msgspec import Struct, structs

from keepwarm.analysis.client import upstream_client
from keepwarm.analysis.replay.recorded import Recorded
from keepwarm.analysis.replies import read_reply
from keepwarm.api.bill import price_reply
from keepwarm.api.codec import hide_surrogates
from keepwarm.api.lifetimes import head_alone
from keepwarm.api.markers import control_for
from keepwarm.api.profiles import Profiles
from keepwarm.api.prompt import THINKING_KINDS
from keepwarm.api.usage import Usage, read_usage
from keepwarm.api.writing import as_refresh
from keepwarm.emulator import Emulator, Reply
from keepwarm.engine import Wire
from keepwarm.errors import KeepwarmError
from keepwarm.settings import Settings
from keepwarm.store.ledger import Row
from keepwarm.text import printable, shorten

_TOOL_CALL_ID = re.compile(rb'"id":\s*"(toolu_[\w-]+)"')


class Answer(Struct):
    status: int
    usage: Usage | None = None
    cost_usd: float | None = None
    note: str = ""


class Target(ABC):
    def __init__(self, settings: Settings) -> None:
        self.refreshes_usd = 0.0
        self._profiles = settings.profiles
        self._url = ""
        self._message_ids: dict[str, str] = {}

    def send(self, recorded: Recorded, wire: Wire) -> Answer:
        body, row = wire.body, recorded.row
        if row.kind == "thread":
            # The request names the message that it continues, and this target gave that message another id.
            for old, new in self._message_ids.items():
                body = body.replace(f'"{old}"'.encode(), f'"{new}"'.encode())
        headers = {"content-type": "application/json", "anthropic-version": recorded.envelope.version or "2023-06-01"}
        headers |= {"anthropic-beta": ",".join(wire.betas)} if wire.betas else {}
        path = "/v1/messages" if recorded.envelope.path.rstrip("/").endswith("/v1/messages") else recorded.envelope.path
        status, reply, note = self._post(recorded, path, headers, body)
        if status >= 300:
            return Answer(status, note=shorten(printable(_error_message(reply)), 500))
        tap = read_reply(reply)
        if row.kind == "thread":
            self._message_ids[read_reply(recorded.reply).message_id] = tap.message_id
        self._adjust(tap.usage, row)
        paid = price_reply(
            tap.usage, row.model, self._profiles, recorded.envelope.platform, self._url + path, tap.course
        )
        return Answer(status, read_usage(tap.usage), paid.cost_usd, tap.error or note)

    def refresh(self, row: Row) -> None:  # noqa: B027
        """A keep-alive refresh, which matters only where time passes as it did."""

    def _adjust(self, usage: dict[str, Any], row: Row) -> None:  # noqa: B027
        """Put in what this target cannot know."""

    @abstractmethod
    def _post(self, recorded: Recorded, path: str, headers: dict[str, str], body: bytes) -> tuple[int, bytes, str]: ...


class Emulated(Target):
    """Its clock follows the recording's. Thinking was signed over other requests, or by the API, so it all passes."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        models = {name: structs.replace(model, prefix_check="none") for name, model in self._profiles.models.items()}
        profiles = Profiles(models, self._profiles.platforms)
        self._now = 0.0
        self._last: tuple[Recorded, Wire] | None = None
        self._emulator = Emulator(
            "anthropic", profiles, log_limit=0, clock=lambda: self._now, accepts_foreign_signatures=True
        )

    def send(self, recorded: Recorded, wire: Wire) -> Answer:
        self._last = self._last if recorded.envelope.side_request else (recorded, wire)
        return super().send(recorded, wire)

    def refresh(self, row: Row) -> None:
        if self._last:
            recorded, wire = self._last
            body = wire.body if row.parent else head_alone(wire.body, None, control_for(row.lifetime))
            answer = super().send(recorded._replace(row=row), wire._replace(pieces=as_refresh(body)))
            self.refreshes_usd += answer.cost_usd or 0

    def _adjust(self, usage: dict[str, Any], row: Row) -> None:
        for counts in (usage, *usage.get("iterations", ())[-1:]):
            counts["output_tokens"] = row.output_tokens or 0

    def _post(self, recorded: Recorded, path: str, headers: dict[str, str], body: bytes) -> tuple[int, bytes, str]:
        self._now = max(self._now, recorded.row.started)
        if recorded.envelope.platform in self._profiles.platforms:
            self._emulator.platform = recorded.envelope.platform
        # A thread's next request answers the recorded tool calls, so the emulator has to have made them.
        ids = _TOOL_CALL_ID.findall(recorded.reply) if recorded.row.kind == "thread" else []
        calls = [{"type": "tool_use", "id": each.decode(), "name": "recorded"} for each in ids]
        self._emulator.responder = lambda _: Reply(calls) if calls else None
        response = self._emulator.handle("POST", path, headers | {"x-api-key": "replay"}, hide_surrogates(body))
        return response.status, response.body, ""


class Named(Target):
    def __init__(self, settings: Settings, key: str) -> None:
        super().__init__(settings)
        self._url, self._drops_thinking = settings.upstream, False
        self.client = upstream_client(settings)
        self.client.headers["x-api-key"] = key

    def _post(self, recorded: Recorded, path: str, headers: dict[str, str], body: bytes) -> tuple[int, bytes, str]:
        upstream, sent = self._url, _without_thinking(body) if self._drops_thinking else body
        try:
            response = self.client.post(upstream.rstrip("/") + path, headers=headers, content=sent)
        except httpx2.HTTPError as error:
            raise KeepwarmError(f"Cannot reach {upstream} ({type(error).__name__}). Check --upstream.") from error
        if response.status_code in (401, 403):
            raise KeepwarmError(f"{upstream} refused the key ({response.status_code}). Check ANTHROPIC_API_KEY.")
        refused_thinking = response.status_code == 400 and b"`signature` in `thinking`" in response.content
        if refused_thinking and recorded.row.status != 400 and not self._drops_thinking:
            self._drops_thinking = True
            status, reply, _ = self._post(recorded, path, headers, body)
            return status, reply, "the upstream refused the recorded thinking, so it is left out from here on"
        return response.status_code, response.content, ""


def _error_message(reply: bytes) -> str:
    try:
        return str(json.loads(reply)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return reply.decode(errors="replace")


def _without_thinking(body: bytes) -> bytes:
    request: dict[str, Any] = json.loads(body)
    for message in request["messages"]:
        if isinstance(message["content"], list):
            message["content"] = [block for block in message["content"] if block.get("type") not in THINKING_KINDS]
    request["messages"] = [each for each in request["messages"] if each["content"] or each["role"] != "assistant"]
    return json.dumps(request).encode()
