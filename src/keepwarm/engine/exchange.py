"""One request's trip upstream and back: what to send, whether to try again, and what to record."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from keepwarm.api.bill import BillTap
from keepwarm.api.codec import encode, fingerprint
from keepwarm.api.request import Request
from keepwarm.engine import accounting
from keepwarm.engine.call import Call
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.planner import savings
from keepwarm.planner.changes import summary, without_particulars
from keepwarm.planner.forms import UNPROVEN
from keepwarm.planner.inputs import Action, Inputs, Plan
from keepwarm.planner.lineage import Clue, Match, Owner, request_clues, text_reply_clues
from keepwarm.planner.reconcile import reconcile
from keepwarm.planner.recovery import Remedy, remedy
from keepwarm.planner.routes import PAUSE_SECONDS, RouteHealth
from keepwarm.planner.state import Change
from keepwarm.settings import Settings
from keepwarm.store.ledger import Arm, Ledger, Recording, Row
from keepwarm.text import header_safe, printable, shorten

log = logging.getLogger("keepwarm")


@dataclass(slots=True)
class Recorder:
    """What all exchanges of one process share."""

    ledger: Ledger
    settings: Settings
    health: RouteHealth
    clock: Callable[[], float]
    listeners: list[Callable[["Exchange"], None]] = field(default_factory=list)  # told of each finished exchange


class Exchange:
    """A request that goes as it is. Only `retry`, `save` and `finish` block, and they raise nothing but StoreBusy."""

    def __init__(self, call: Call, recorder: Recorder, row: Row | None) -> None:
        self.call, self.row = call, row
        self.body, self.betas = call.body, call.betas
        self.action: Action = "passed"
        self.reason = ""
        self.status = 0
        self.finished = False
        self._recorder = recorder
        self._tap = BillTap()
        self._unsaved: list[int] = []
        self._began = time.monotonic()
        self._reply: list[bytes] | None = [] if recorder.settings.record and row else None

    def response_headers(self) -> dict[str, str]:
        headers = {"keepwarm-action": self.action, "keepwarm-reason": header_safe(self.reason)}
        return headers | ({"keepwarm-conversation": self.row.conversation} if self.row else {})

    def retry(self, status: int, body: bytes) -> bool:
        """After a 400 or a 413. If true, `body` and `betas` have changed and should be sent."""
        return False

    def release(self) -> None:
        """Let go of the request once the upstream has taken it, so that a long stream holds little memory."""
        if self._reply is None and not self._recorder.settings.keep_alive:
            self._forget_bodies()

    def _forget_bodies(self) -> None:
        self.call.body = self.body = b""

    def see_chunk(self, chunk: bytes) -> bool:
        """Part of an event stream. If true, `save` must run before the client gets the chunk."""
        self._tap.feed(chunk)
        self._seen(chunk)
        return bool(self._tap.clues) or (self._tap.complete and not self.finished)

    def see_body(self, body: bytes) -> None:
        """A whole reply or error. `finish` must run before the client gets it."""
        if self.status < 300:
            self._tap.read_whole(body)
        else:
            self._tap.feed(b"data:" + body.replace(b"\n", b" ") + b"\n")
        self._seen(body)

    def _seen(self, data: bytes) -> None:
        if (row := self.row) and row.first_output_ms is None:
            elapsed = (time.monotonic() - self._began) * 1000
            if row.first_token_ms is None and self._tap.has_content:
                row.first_token_ms = elapsed
            if self._tap.has_output:
                row.first_output_ms = elapsed
        if self._reply is not None:
            self._reply.append(data)

    def save(self) -> None:
        if self._tap.complete and not self.finished:
            self.finish()
        elif (row := self.row) and (clues := self._clues()):
            self._store(lambda: self._recorder.ledger.add_clues(row, clues))
        else:
            self._tap.clues.clear()

    def finish(self, status: int | None = None) -> None:
        if self.finished:
            return
        self.status = status or self.status
        if row := self.row:
            self._tap.close()
            self._account(row)
            self._store(lambda: self._recorder.ledger.finish(row, self._clues(), self._recording()))
        self.finished = True
        self._conclude()
        for listener in self._recorder.listeners:
            listener(self)

    def _store(self, write: Callable[[], None]) -> None:
        try:
            write()
        except StoreBusy:
            raise
        except StoreError as error:
            # The row stays unfinished, and the next request can still find it by its weak clue.
            log.error("%s", error)
            self._unsaved += self._tap.clues
        self._tap.clues.clear()

    def _clues(self) -> list[Clue]:
        return []

    def _conclude(self) -> None:
        pass

    def _account(self, row: Row) -> None:
        tap = self._tap
        row.status, row.error, row.stop_reason, row.miss_reason = (
            self.status,
            tap.error,
            tap.stop_reason,
            tap.miss_reason,
        )
        row.total_ms, row.reply = (time.monotonic() - self._began) * 1000, tap.reply
        accounting.bill(row, tap, self.call, self._recorder.settings)

    def _recording(self, inputs: Inputs | None = None) -> Recording | None:
        if self._reply is None:
            return None
        reply = b"".join(self._reply)
        return accounting.recording(self.call, inputs, self.body, self.betas, reply, self._recorder.settings)


class Reconciled(Exchange):
    """A request that went through the reconciler. Without a row, nothing of it is stored."""

    def __init__(
        self,
        call: Call,
        recorder: Recorder,
        row: Row | None,
        inputs: Inputs,
        owner: Owner,
        match: Match | None,
        notes: tuple[str, ...],
        arm: Arm = "keepwarm",
    ) -> None:
        super().__init__(call, recorder, row)
        self._owner, self._match, self._arm = owner, match, row.arm if row else arm
        self._notes = [Change("policy", "applied", detail=note) for note in notes]
        self._remedy: Remedy | None = None
        self._adopt_plan(inputs, self._notes)

    def _adopt_plan(self, inputs: Inputs, notes: list[Change]) -> None:
        plan = reconcile(inputs)
        match, request = self._match, inputs.request
        if match and not match.same_conversation:
            plan.changes, plan.quote = without_particulars(plan.changes) if match.same_owner else [], ""
            if not (inputs.force_rebase or inputs.state_was_lost):
                plan.reason = UNPROVEN if plan.action == "rebased" else summary(plan.changes) or "no change"
        plan.turn.trace.proof = match.proof if match else 0
        reason = "; ".join(dict.fromkeys([plan.reason, *(note.detail for note in notes)]))
        if self.row:
            self._describe(self.row, inputs, plan, reason, [*plan.changes, *notes])
            clues = request_clues(request, self._owner, proven=bool(match and match.proof))
            if match is None and request.tools.loaded:
                clues.append((self._owner.head(request), 0))
            self._recorder.ledger.begin(self.row, plan.turn, clues, match.candidate if match else None)
        self.inputs, self.plan, self._notes = inputs, plan, notes
        if self._arm == "keepwarm":
            self.body, self.betas, self.action, self.reason = plan.body, plan.betas, plan.action, reason
        else:
            self.body, self.reason = request.body, f"{self._arm}: would be {plan.action}: {reason}"

    def _describe(self, row: Row, inputs: Inputs, plan: Plan, reason: str, changes: list[Change]) -> None:
        request, match = inputs.request, self._match
        row.parent = match.candidate.id if match and (match.same_conversation or match.same_owner) else None
        row.kind = "thread" if request.fields.get("thread") else "message"
        row.model, row.action, row.reason = shorten(printable(request.model), 200), plan.action, printable(reason)
        row.changes = encode(changes).decode()
        row.lifetime, row.overhead_tokens = plan.turn.trace.lifetime, plan.overhead_tokens
        row.credential, row.user_id, row.warm_at = self._owner.credential, self._owner.user, row.started
        row.new_input, row.results = _last_turn(request)

    def response_headers(self) -> dict[str, str]:
        if self.status in (401, 403):  # The caller may have named an account that is not its own.
            return {"keepwarm-action": "passed", "keepwarm-reason": "the upstream refused the credential"}
        headers = super().response_headers()
        if self.plan.quote:
            headers["keepwarm-reason"] = header_safe(f"{self.reason}: {self.plan.quote}")
        if self._arm == "keepwarm" and self.inputs.strip_thinking:
            headers["keepwarm-recovery"] = "thinking-stripped"
        return headers

    def retry(self, status: int, body: bytes) -> bool:
        cure = remedy(self.inputs, self.plan, status, body) if self._arm == "keepwarm" else None
        if cure is None:
            return False
        if cure.step == "begin again":
            inputs = replace(self.inputs, state_was_lost=True)
            note = Change("state_lost", "rebased", detail="its thinking was refused as sent")
        elif cure.step == "strip thinking":
            inputs = replace(self.inputs, strip_thinking=True)
            note = Change("thinking_stripped", "applied", detail="thinking signed over an earlier rewrite was stripped")
        else:
            routes = " and ".join(sorted(cure.without))
            why = f"the upstream rejected what keepwarm added ({routes})"
            inputs = replace(self.inputs, force_rebase=why, rejected=self.inputs.rejected | cure.without)
            note = Change("route_rejected", "rebased", routes, why)
        sent = self.body, self.betas
        try:
            self._adopt_plan(inputs, [*self._notes, note])
        except StoreBusy:
            raise
        except Exception:
            log.exception("Could not prepare the retry, so the upstream's error goes to the client.")
            return False
        self._remedy = cure if cure.without else self._remedy
        return (self.body, self.betas) != sent or (cure.step == "begin again" and self.retry(status, body))

    def _forget_bodies(self) -> None:
        super()._forget_bodies()
        self.plan.body = b""
        self.inputs.request.forget_text()

    def _clues(self) -> list[Clue]:
        tap, request = self._tap, self.inputs.request
        strong = [*self._unsaved, *tap.clues]
        if tap.complete and self.row and self.row.kind == "thread":
            strong.append(fingerprint(tap.message_id.encode()))
        prefix = request.prefix(request.end)
        clues = [(self._owner.strong(clue), prefix) for clue in strong]
        if tap.reply is not None and not tap.has_lasting_clue:
            clues += text_reply_clues(self.plan.turn.trace, self._owner, tap.reply)
        return clues

    def _recording(self, inputs: Inputs | None = None) -> Recording | None:
        return super()._recording(self.inputs)

    def _account(self, row: Row) -> None:
        super()._account(row)
        if usage := row.usage:
            live = self._arm == "keepwarm"
            row.saved_usd = (savings.saved_usd if live else savings.would_have_saved_usd)(self.inputs, self.plan, usage)
            row.saved_usd = accounting.on_its_terms(row.saved_usd, row, self.inputs.profile.model)
            row.verified = savings.verdict(self.inputs, self.plan, accounting.first_pass(row)) if live else None

    def _conclude(self) -> None:
        health, now, model = self._recorder.health, self._recorder.clock(), self.inputs.profile.model_id
        target, minutes = (self.call.upstream, self._owner.credential, model), PAUSE_SECONDS // 60
        if self.row is None or self.status >= 300:
            return  # Counting has refusals of its own, which say nothing about a route.
        # An upstream may take a conversation's first request and still refuse its changes.
        occasion = target, self.inputs.parent is None
        if self._remedy is None:
            health.accept(occasion, self.plan.carried if self.inputs.parent else self.plan.added)
        elif self._remedy.blame != "none":
            refused = [*self._remedy.without]
            if self._remedy.blame == "suspect":
                refused = health.suspect(occasion, refused, self._owner.user or self.row.conversation)
            health.reject(target, refused, now)
            for route in sorted(refused):
                log.warning("The upstream rejects the %s route on %s. It is off for %d minutes.", route, model, minutes)
        if self.row and self.row.verified:
            for route in health.check(target, self.plan.carried, self.row.verified == "hit", now):
                log.warning(
                    "The %s route keeps missing the cache on %s. New conversations avoid it for %d minutes. "
                    "Run `keepwarm doctor` for the settings that fit this upstream.",
                    *(route, model, minutes),
                )


def _last_turn(request: Request) -> tuple[int, str]:
    """Whether the user said something new, and how the tool calls of the last reply went."""
    new_input, results = False, list[tuple[str, bool]]()
    for message in reversed(request.messages):
        if message.role == "assistant":
            names = dict(message.calls)
            return int(new_input), encode([(names.get(call, ""), failed) for call, failed in results]).decode()
        new_input |= message.new_input and not message.results
        results += message.results
    return int(new_input), "[]"
