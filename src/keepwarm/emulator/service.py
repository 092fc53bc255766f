"""The Messages service behind the HTTP paths: its state, and one request's way from admission to a billed reply."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct, field, structs

from keepwarm.api.profiles import DEFAULT_FALLBACKS, Profiles
from keepwarm.api.prompt import BINDING_BETA, Json, digest_of
from keepwarm.api.usage import Usage
from keepwarm.emulator import billing, transcript, wire
from keepwarm.emulator.admission import Admitted, admit
from keepwarm.emulator.billing import Iteration
from keepwarm.emulator.caching import UpstreamCache
from keepwarm.emulator.call import ApiError, Exchange, Submission, new_id
from keepwarm.emulator.diagnostics import Diagnostics
from keepwarm.emulator.replies import Reply, complete, plain_reply
from keepwarm.emulator.resumption import stop_details
from keepwarm.emulator.rules import Rules
from keepwarm.emulator.shapes import check_request
from keepwarm.emulator.threads import Threads


class Workspace(Struct):
    """What one credential can see."""

    cache: UpstreamCache
    threads: Threads = field(default_factory=Threads)
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    batches: dict[str, tuple[Json, list[Json]]] = field(default_factory=dict)


class Service:
    def __init__(self, platform: str, profiles: Profiles, rules: Rules, clock: Callable[[], float] | None) -> None:
        self.platform, self.profiles, self.rules = platform, profiles, rules
        self.responder: Callable[[Json], Reply | None] | None = None
        self.listings: dict[str, list[Json]] = {}
        self._clock = clock or (lambda: 0.0)
        self._advanced = 0.0
        self._lock = threading.Lock()
        self._script: deque[Reply] = deque()
        self._workspaces: defaultdict[str, Workspace] = defaultdict(lambda: Workspace(UpstreamCache(self.rules)))

    @property
    def now(self) -> float:
        return self._clock() + self._advanced

    def advance(self, seconds: float) -> None:
        """Move the clock forward."""
        if not seconds >= 0:
            raise ValueError(f"The clock only moves forward, not by {seconds} seconds.")
        with self._lock:
            self._advanced += seconds

    def script(self, *replies: Reply) -> None:
        """Queue replies. Each answers one request that passes validation."""
        with self._lock:
            self._script.extend(replies)

    def reset(self) -> None:
        """Forget every cache entry, thread, batch, listing and queued reply."""
        with self._lock:
            self._script.clear()
            self._workspaces.clear()
            self.listings.clear()

    def workspace(self, credential: str) -> Workspace:
        with self._lock:
            return self._workspaces[credential]

    def _admit(self, request: Json, entry: Exchange, workspace: Workspace, *, batch: bool = False) -> list[Admitted]:
        """The request for its own model, then for each fallback: it has to be valid for all of them."""
        check_request(request)
        call = Submission(request, entry.betas, self.profiles.get(request["model"], self.platform), self.rules, batch)
        if self.rules.keys_are_organizations:
            call.organization = digest_of(wire.credential(entry.headers))
        if request.get("thread"):
            with self._lock:
                call.request = workspace.threads.expand(call, self.now)
        attempts = [admit(call, self.listings)]
        attempts += self._admit_fallbacks(call)
        entry.offered, entry.effort = attempts[0].offer.tools, attempts[0].effort
        entry.system_text = transcript.system_text(attempts[0].reading)
        entry.passages = transcript.passages(attempts[0].reading)
        return attempts

    def _admit_fallbacks(self, call: Submission) -> list[Admitted]:
        def admit_with(changes: Json) -> Admitted:
            other = call.request | changes
            check_request(other)
            profile = self.profiles.get(other["model"], self.platform)
            return admit(structs.replace(call, request=other, profile=profile), self.listings)

        fallbacks = call.request.get("fallbacks")
        if isinstance(fallbacks, list):
            return [admit_with({key: value for key, value in each.items() if value is not None}) for each in fallbacks]
        if fallbacks == DEFAULT_FALLBACKS and call.profile.model.default_fallbacks:
            with suppress(ApiError):  # The client did not choose this model, so the refusal simply stands.
                return [admit_with({"model": call.profile.model.default_fallbacks[0]})]
        return []

    def _count(self, request: Json, entry: Exchange, workspace: Workspace) -> int:
        return self._admit({**request, "max_tokens": None}, entry, workspace)[0].prompt.tokens

    def _create(self, request: Json, entry: Exchange, workspace: Workspace, *, batch: bool = False) -> Reply:
        """Fill in `entry` with the message, and return the reply that it was made from."""
        if request.get("max_tokens") is None:
            raise ApiError("max_tokens: Field required")
        started = self.now
        attempts = self._admit(request, entry, workspace, batch=batch)
        pause = self.rules.first_token_seconds if request.get("stream") else 0
        opening: list[Json] = []
        iterations: list[Iteration] = []
        for admitted, following in zip(attempts, [*attempts[1:], None], strict=True):
            with self._lock:
                found = workspace.cache.read(admitted.prompt, started)
            if self.rules.latency_seconds:
                time.sleep(self.rules.latency_seconds)
            reply = self._next_reply(admitted)
            if (failure := reply.failure()) and not (reply.mid_stream and request.get("stream")):
                raise failure
            prewarms = request["max_tokens"] == 0
            content, stop_reason = ([], "max_tokens") if prewarms else complete(reply, admitted, opening)
            prompts, outputs = zip(*billing.passes(admitted, content), strict=True)
            with self._lock:  # The response begins here, and only now can others read what it writes.
                own = [workspace.cache.write(prompts[0], found, started, after_seconds=pause)]
                own += [workspace.cache.bill(prompt, started) for prompt in prompts[1:]]
            own = [structs.replace(usage, output=output) for usage, output in zip(own, outputs, strict=True)]
            model = admitted.call.request["model"]
            iterations += [Iteration("message", model, usage) for usage in own]
            if stop_reason != "refusal" or following is None:
                break
            switch = {"from": {"model": model}, "to": {"model": following.call.request["model"]}}
            opening.append({"type": "fallback", **switch, "trigger": {"type": "refusal", "category": reply.category}})
        if request.get("compaction") or opening:
            iterations[-1].kind = "compaction" if request.get("compaction") else "fallback_message"

        message = _message(admitted, reply, content, stop_reason, billing.reported(admitted, content, iterations, own))
        with self._lock:
            if request.get("diagnostics") is not None:
                message["diagnostics"] = workspace.diagnostics.compare(attempts[0], message["id"])
            if request.get("thread") and not failure:
                workspace.threads.hold(attempts[0].call, message, self.now)
        entry.reply, entry.error = message, failure.message if failure else None
        entry.usage, entry.passes = sum(own, Usage()), own
        return reply

    def _next_reply(self, admitted: Admitted) -> Reply:
        """A request for no tokens says nothing, so it takes a scripted error but leaves any other reply."""
        request = admitted.call.request
        silent = request["max_tokens"] == 0
        with self._lock:
            if self._script and not (silent and self._script[0].status == 200):
                return self._script.popleft()
        if silent:
            return Reply()
        return (self.responder and self.responder(request)) or plain_reply(admitted)


def _message(admitted: Admitted, reply: Reply, content: list[Json], stop_reason: str, usage: Json) -> Json:
    message: Json = {
        "id": new_id("msg"),
        "type": "message",
        "role": "assistant",
        "model": admitted.call.request["model"],
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "usage": usage,
    }
    if stop_reason == "refusal":
        message["stop_details"] = {"type": "refusal", "category": reply.category}
    elif details := stop_details(admitted.call, stop_reason):
        message["stop_details"] = details
    if BINDING_BETA in admitted.call.betas:
        message["input_transformations"] = admitted.binding.transformations
    if admitted.call.request.get("context_management"):
        message["context_management"] = {"applied_edits": admitted.applied_edits}
    return message
