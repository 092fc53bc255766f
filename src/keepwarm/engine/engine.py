"""From a call to the request that goes upstream."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from hashlib import blake2b
from random import random

from msgspec import DecodeError, Raw

from keepwarm.api.codec import encode, fields_of, hide_surrogates, items_of, restore_surrogates, with_field
from keepwarm.api.request import Reader, Request, TooDeep, Unreadable
from keepwarm.api.tools import Tool
from keepwarm.engine.call import Call, Refusal
from keepwarm.engine.exchange import Exchange, Reconciled, Recorder
from keepwarm.engine.keep_alive import KeepAlive
from keepwarm.engine.log_line import log_exchange
from keepwarm.errors import StoreBusy, StoreError
from keepwarm.planner.declared_parts import compile_patterns
from keepwarm.planner.inputs import Inputs, Options
from keepwarm.planner.lineage import Match, Owner, find_parent, keyed
from keepwarm.planner.reconcile import reconcile
from keepwarm.planner.routes import RouteHealth
from keepwarm.planner.state import Parent
from keepwarm.policy.enforcing import definitions, enforce
from keepwarm.policy.governor import Governor, Review
from keepwarm.settings import Settings
from keepwarm.store.database import Database
from keepwarm.store.ledger import Arm, Ledger, Row

log = logging.getLogger("keepwarm")
_RECENT_HEAD_SECONDS = 3600


@dataclass(slots=True)
class _Placed:
    """A request, with where it stands in its conversation."""

    inputs: Inputs
    owner: Owner
    match: Match | None
    conversation: str
    arm: Arm
    notes: tuple[str, ...] = ()


class Engine:
    """Safe to share between threads. `open` blocks on the store."""

    def __init__(self, settings: Settings, database: Database, clock: Callable[[], float] = time.time) -> None:
        self.settings = settings
        self.ledger = Ledger(database)
        self.recorder = Recorder(self.ledger, settings, RouteHealth(), clock, [log_exchange])
        self._clock = clock
        self._reader = Reader()
        self._governor = Governor(database, settings)
        self._enforcing = self._governor.enforcing and not settings.observe
        self._options = Options(settings.instructions, compile_patterns(settings.volatile), settings.ttl)
        self.keep_alive = KeepAlive(self.recorder) if settings.keep_alive and not settings.observe else None
        self._secret = self.ledger.secret()
        self._keys = lru_cache(256)(lambda upstream: blake2b(upstream.encode(), key=self._secret).digest())

    @property
    def enforcing(self) -> bool:
        """A policy is set, so no request may go upstream unchecked."""
        return self._enforcing

    def store_problem(self) -> str | None:
        try:
            self.ledger.probe()
        except StoreError as error:
            log.error("%s", error)
            return "the store is unavailable"
        return None

    def open(self, call: Call) -> Exchange:
        """Raises Refusal, or StoreBusy on a thread that never waits; then it is safe to call again."""
        request = None
        try:
            if call.untouchable:
                raise Unreadable(call.untouchable)
            if call.endpoint == "batch":
                return self._batch(call)
            request = self._read(call, call.body)
            placed = self._place(call, request)
            return self._count(call, placed) if call.endpoint == "count" else self._message(call, placed)
        except (Refusal, StoreBusy):
            raise
        except TooDeep as error:
            raise Refusal(400, f"{error}. Flatten the deepest value.") from error
        except Unreadable as error:
            reason = call.untouchable or f"unreadable body: {error}"
            if self._enforcing:
                raise Refusal(400, f"the tool policy cannot check this request ({reason}).") from error
            return self._as_it_came(call, reason, recorded=call.endpoint == "messages")
        except StoreError as error:
            log.error("%s", error)
            if self._enforcing or (request and self._needs_its_state(call, request)):
                raise Refusal(503, "the store is unavailable, and this request needs it. Try again.") from error
            return self._as_it_came(call, "the store is unavailable", recorded=False)
        except Exception as error:
            log.exception("A fault in keepwarm. Please report it with this traceback.")
            if self._enforcing:
                raise Refusal(503, "the tool policy could not be applied. See the gateway's log.") from error
            return self._as_it_came(call, "a fault in keepwarm; see its log", recorded=call.endpoint == "messages")

    def _needs_its_state(self, call: Call, request: Request) -> bool:
        profile = self.settings.profiles.get(request.model, call.platform)
        checks = profile.model.prefix_check != "none"
        return checks and not self.settings.observe and request.replays_thinking()

    def _credential(self, call: Call) -> int:
        return keyed(self._secret, call.credential.encode(errors="surrogateescape"))

    def _read(self, call: Call, body: bytes) -> Request:
        return self._reader.read(body, call.betas, seed=self._credential(call), model=call.model)

    def _place(self, call: Call, request: Request) -> _Placed:
        now = self._clock()
        owner = Owner.of(self._keys(call.upstream), self._credential(call), request, call.user)
        match = find_parent(request, owner, self.ledger, now, any_user=call.endpoint == "count" and not owner.user)
        ours = match.candidate if match and match.same_conversation else None
        conversation = ours.conversation if ours else call.new_conversation
        arm = self._arm(match.candidate.arm if match and (ours or match.same_owner) else None)
        turn = self.ledger.turn(match.candidate) if match else None

        inputs = Inputs(
            request, None, self.settings.profiles.get(request.model, call.platform, request.fallbacks + call.fallbacks)
        )
        placed = _Placed(inputs, owner, match, conversation, arm)
        if request.fields.get("thread"):
            self._check_thread(request, bool(turn and turn.trace.altered and ours and ours.arm == arm == "keepwarm"))
        if request.option("thread", "type") != "continue":
            if turn and match and match.same_owner and not ours and self._enforcing:
                # It may be the same conversation, so its changes are judged, but it gets nothing of the other's.
                self._review(call, placed, {t.name: t for t in turn.declared if t.name in request.tools.by_name})
            self._govern(call, placed, {tool.name: tool for tool in turn.declared} if turn and ours else None)
        if match and turn:
            candidate = match.candidate
            bypassed = match.bypassed or (candidate.arm == "keepwarm") != (arm == "keepwarm")
            age = now - candidate.warm_at
            inputs.parent = Parent(turn, match.echo, match.trusted, bypassed, age, candidate.usage)
        elif request.tools.loaded:
            inputs.recent_head = self._recent_head(inputs.request, owner, now)
        target = (call.upstream, owner.credential, inputs.profile.model_id)
        inputs.options, inputs.late_betas, inputs.side_request = (
            self._options,
            call.late_betas,
            call.is_side_request,
        )
        inputs.rejected = self.recorder.health.rejected(target, now)
        inputs.missing = self.recorder.health.missing(target, now)
        inputs.purpose, inputs.now = call.endpoint, now
        return placed

    def _arm(self, inherited: str | None) -> Arm:
        if self.settings.observe:
            return "observe"
        held_out = inherited == "holdout" if inherited else random() * 100 < self.settings.holdout
        return "holdout" if held_out else "keepwarm"

    def _check_thread(self, request: Request, parent_was_rewritten: bool) -> None:
        if self._enforcing or (parent_was_rewritten and request.option("thread", "type") == "create"):
            why = "a tool policy is set" if self._enforcing else "this conversation is being kept warm"
            raise Refusal(400, f"threads are off because {why}. Send the full history.", "thread_unsupported_request")

    def _review(self, call: Call, placed: _Placed, before: dict[str, Tool] | None) -> Review:
        wanted, inline = definitions(placed.inputs.request)
        review = self._governor.review(
            wanted,
            before=before,
            owner=placed.owner.name,
            conversation=placed.conversation,
            record=call.endpoint == "messages",
            record_refusals=call.endpoint == "batch",
            inline=inline,
            proven=bool(placed.match and placed.match.same_conversation),
            app=call.labels(self.settings.default_labels).get("app", ""),
        )
        placed.notes += review.notes
        return review

    def _govern(self, call: Call, placed: _Placed, before: dict[str, Tool] | None) -> None:
        inputs, review = placed.inputs, self._review(call, placed, before)
        if self.settings.observe:
            return
        inputs.withdrawn = review.withdrawn
        if review.replaced or self._enforcing:
            inputs.request = self._read(call, enforce(inputs.request, review.replaced))
            inputs.governed = bool(review.replaced)

    def _recent_head(self, request: Request, owner: Owner, now: float) -> tuple[Tool, ...]:
        for candidate in self.ledger.with_clue(owner.head(request), 0)[:1]:
            if now - candidate.warm_at < _RECENT_HEAD_SECONDS:
                head = tuple(tool for tool in self.ledger.turn(candidate).state.tools if not tool.deferred)
                if {tool.digest for tool in head} == {tool.digest for tool in request.tools.loaded}:
                    return head
        return ()

    def _message(self, call: Call, placed: _Placed) -> Exchange:
        row = Row(conversation=placed.conversation, started=self._clock(), arm=placed.arm)
        return Reconciled(call, self.recorder, row, placed.inputs, placed.owner, placed.match, placed.notes)

    def _count(self, call: Call, placed: _Placed) -> Exchange:
        return Reconciled(call, self.recorder, None, placed.inputs, placed.owner, placed.match, (), placed.arm)

    def _batch(self, call: Call) -> Exchange:
        try:
            source = hide_surrogates(call.body)
            items = items_of(fields_of(source)["requests"])
            bodies = [bytes(fields_of(item)["params"]) for item in items]
        except RecursionError as error:
            raise TooDeep from error
        except (DecodeError, KeyError) as error:
            raise Unreadable("it is not a list of requests with params") from error
        betas, changed = dict.fromkeys(call.betas), 0
        for index, body in enumerate(bodies):
            placed = self._place(call, self._read(call, body))
            wire = placed.inputs.request.body
            if placed.arm == "keepwarm":
                plan = reconcile(placed.inputs)
                wire = plan.body
                betas |= dict.fromkeys(plan.betas)
            if wire != body:
                items[index], changed = Raw(with_field(items[index], "params", Raw(wire))), changed + 1
        exchange = Exchange(call, self.recorder, None)
        exchange.action, exchange.reason = "unchanged", f"{changed} of {len(items)} batch items were rewritten"
        if changed or self._enforcing:
            exchange.action = "carried" if changed else "unchanged"
            exchange.body = restore_surrogates(with_field(source, "requests", Raw(encode(items))))
        exchange.betas = tuple(betas)
        return exchange

    def _as_it_came(self, call: Call, reason: str, *, recorded: bool) -> Exchange:
        row = Row(conversation=call.new_conversation, started=self._clock(), reason=reason) if recorded else None
        try:
            if row:
                self.ledger.begin(row, None, ())
        except StoreBusy:
            raise
        except StoreError as error:
            log.error("%s", error)
            row = None
        exchange = Exchange(call, self.recorder, row)
        exchange.reason = reason
        return exchange
