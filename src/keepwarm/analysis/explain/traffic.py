"""Explaining logged requests: each is compared with the one it follows, and shown to an observing engine."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import PurePath
from typing import Any

import msgspec
from msgspec import structs

from keepwarm.analysis.explain import hazards
from keepwarm.analysis.explain.billing import LoggedUsage, read_logged_usage
from keepwarm.analysis.explain.changes import note_the_rebase
from keepwarm.analysis.explain.echoes import Echo, find_echoes, has_another_head
from keepwarm.analysis.explain.ledger import Explainer
from keepwarm.analysis.explain.logs import Logged
from keepwarm.analysis.explain.misses import (
    CLEARED_BY_THE_SERVER,
    Finding,
    Record,
    as_changes,
    diagnose,
    refusal,
)
from keepwarm.analysis.explain.observer import Observer
from keepwarm.analysis.explain.prompts import MALFORMED, View, compare
from keepwarm.analysis.explain.report import Damage, ExplainedConversation, ExplainedRequest
from keepwarm.analysis.explain.sharing import head_tokens
from keepwarm.analysis.rehearsal import Past, temporary_store
from keepwarm.analysis.replies import read_reply
from keepwarm.api.bill import Bill, BillTap, Pass, price_passes, price_reply
from keepwarm.api.codec import decode, encode, fields_of, items_of
from keepwarm.api.errors import read_complaint
from keepwarm.api.limits import LIFETIME_SECONDS
from keepwarm.api.profiles import UNKNOWN_PLATFORM, Profile
from keepwarm.api.prompt import blocks_of
from keepwarm.api.reply import is_whole
from keepwarm.api.request import Reader, Request, Unreadable
from keepwarm.api.usage import Usage, terms_of
from keepwarm.engine import Call
from keepwarm.settings import Settings
from keepwarm.store.ledger import Row

_COMPACTED = "x-claude-code-context-compacted"
_SERVER_CALL = re.compile(rb'"type"\s*:\s*"(?:server|mcp)_tool_use"')
_SIDE_CLASSES = ("compaction", "auxiliary")


@dataclass(slots=True)
class _Sent:
    logged: Logged
    request: Request
    profile: Profile
    tap: BillTap
    failed: bool
    side: bool
    usage: Mapping[str, Any]  # as the API reports it; empty if none was logged
    paid: Bill | None = None
    conversation: ExplainedConversation | None = None
    past: Past | None = None
    read_at: float | None = None  # when a later request last read what it cached


class Traffic:
    def __init__(self, settings: Settings, advance: Callable[[int], None] = lambda size: None) -> None:
        self.conversations: list[ExplainedConversation] = []
        self.past: list[Past] = []
        self.damage: dict[str, Damage] = {}
        self.files_with_requests: set[str] = set()
        self._settings, self._advance = settings, advance
        self._reader = Reader()
        self._named: defaultdict[str, int] = defaultdict(int)

    def explain(self, logs: Iterable[list[Logged]]) -> None:
        with temporary_store() as store:
            for number, run in enumerate(_runs([[*self._read(log)] for log in logs])):
                self._explain_run(f"run {number}", run, Observer(self._settings, store))
        for conversation in self.conversations:
            conversation.number_misses()
            conversation.warnings += hazards.repeated_compaction(conversation)

    def _damaged(self, logged: Logged) -> None:
        self.damage.setdefault(logged.source, Damage(logged.source)).note(logged.line)

    def _read(self, log: list[Logged]) -> Iterator[_Sent]:
        profiles = self._settings.profiles
        threads: dict[str, _Sent] = {}
        for logged in log:
            tap = read_reply(logged.reply)
            call = Call(logged.body, logged.headers, "", "")
            platform = logged.platform or self._settings.platform or profiles.platform_of(logged.host)
            try:
                request = self._reader.read(_in_full(logged.body, threads), call.betas, model=logged.model)
                usage = read_logged_usage(tap.usage)
                msgspec.convert(tap.course.opening, LoggedUsage | None)
            except (Unreadable, *MALFORMED):
                self._damaged(logged)
                continue
            profile = profiles.get(request.model, "anthropic" if platform == UNKNOWN_PLATFORM else platform)
            failed = not usage and (logged.status not in (None, 200) or bool(tap.error))
            side = call.is_side_request or logged.headers.get("x-claude-code-request-class") in _SIDE_CLASSES
            sent = _Sent(logged, request, profile, tap, failed, side, usage or {})
            if usage:
                sent.paid = price_reply(usage, request.model, profiles, platform, logged.host, tap.course)
            if request.fields.get("thread") and not failed:
                threads[tap.message_id] = threads[""] = sent
            self.files_with_requests.add(logged.source)
            yield sent

    def _explain_run(self, name: str, run: list[_Sent], observer: Observer) -> None:
        echoes = _echoes_in(run)
        replies = {
            echo.parent: bytes(sent.request.history[echo.turn])
            for sent, echo in zip(reversed(run), reversed(echoes), strict=True)
            if echo and echo.turn >= 0
        }
        view_of = lru_cache(maxsize=32)(lambda index: View(run[index].request, run[index].profile))
        by_reply: dict[object, int] = {}
        by_row: dict[int | None, int] = {}
        explainer, now = Explainer(observer.ledger, self._settings.profiles), 0.0
        needs_emulating = any(sent.paid is None and not sent.failed for sent in run)
        for index, (sent, echo) in enumerate(zip(run, echoes, strict=True)):
            self._advance(len(sent.logged.body) + len(sent.logged.reply))
            now = max(now, sent.logged.started or 0)
            parent = echo.parent if echo else by_reply.get(_previous_message(sent.request))
            logged, request = sent.logged, sent.request
            step = ExplainedRequest(request.model, logged.started, None, None, tools=request.tools.loaded)
            step.labels = logged.labels
            try:
                view = view_of(index)
            except MALFORMED:
                if not sent.failed:
                    self._damaged(sent.logged)
                    continue
            if sent.failed:
                if logged.status == 400:
                    complaint = read_complaint(400, logged.reply)
                    step.miss = refusal(complaint.topic, complaint.words)
                self._file(sent, step, run[parent] if parent is not None else None)
                continue
            call = Call(logged.body, logged.headers, name, sent.profile.platform_name, model=logged.model)
            reply = logged.reply if sent.tap.has_content else _as_reply(replies.get(index)) or logged.reply
            past = sent.past = Past(call, request, sent.profile, now, reply, step)
            if needs_emulating:
                may_overlap = sent.paid is None and parent is None and logged.started is not None
                self._bill_if_unbilled(sent, step, observer.emulate(view.prompt, now, may_overlap=may_overlap))
            assert sent.paid
            step.usage, step.cost_usd = sent.paid.total, sent.paid.cost_usd
            exchange = observer.see(past, sent.usage)
            row, inputs = exchange.row, exchange.intent and exchange.intent.inputs
            found = inputs and inputs.parent
            assert row
            past.app = row.app
            past.leaves_thinking_behind = bool(inputs and inputs.leaves_thinking_behind)
            by_reply[sent.tap.message_id] = by_row[row.id] = index
            if found and row.parent in by_row and found.echo >= (echo.turn if echo else 0):
                parent = by_row[row.parent]
            before = run[parent] if parent is not None and run[parent].past else None
            if before and index not in replies and has_another_head(before.request, sent.request):
                sent.side = len(run) > 2
            if before and parent is not None:
                self._compare(before, sent, step, view_of(parent), view, row)
            elif miss := explainer.unshared(row, sent.paid):
                step.miss, miss.emulated, miss.inferred = miss, step.emulated, logged.started is None
            step.saved_usd = row.saved_usd
            if step.miss and step.miss.cause == "simultaneous_write":
                # The observer takes requests one at a time, so it cannot see what waiting would have saved.
                step.saved_usd = max(row.saved_usd or 0, step.miss.cost_usd or 0)
            past.parent = before.past if before else None
            self.past.append(past)
            conversation = self._file(sent, step, before)
            if len(conversation.steps) == 1 or step.changes:
                conversation.warnings += view.warnings(conversation.id)
            if view.marked and sent.paid and not sent.paid.last.cached:
                warning = hazards.under_minimum(conversation.id, step.model, self._settings.profiles)
                conversation.warnings += [warning] * (warning not in conversation.warnings)

    def _bill_if_unbilled(self, sent: _Sent, step: ExplainedRequest, emulated: Usage) -> None:
        if sent.paid is None:
            terms = terms_of(sent.profile, sent.request.fields, sent.logged.host)
            sent.paid = price_passes([Pass(step.model, emulated, terms=terms)], self._settings.profiles)
            sent.usage, step.emulated = emulated.as_reported(), True

    def _compare(self, before: _Sent, sent: _Sent, step: ExplainedRequest, old: View, new: View, row: Row) -> None:
        assert before.paid and sent.paid
        times = sent.logged.started, before.read_at or before.logged.started
        idle = None if times[0] is None or times[1] is None else times[0] - times[1]
        record = Record(
            sent.paid, sent.profile.model, before.paid.last, idle, LIFETIME_SECONDS.get(old.ttl or "", 0), []
        )
        record.api_reason, record.emulated = sent.tap.miss_reason, step.emulated
        if sent.side:
            if has_another_head(before.request, sent.request):
                record.abandoned_head = head_tokens(old.request.tools.loaded, old.request.system.text, old.profile)
                step.miss = diagnose(record)
            return
        record.findings = compare(old, new)
        if _COMPACTED in sent.logged.headers and record.findings:
            record.findings = [f for f in record.findings if f.cause not in ("compaction", "history_changed")]
            record.findings.append(Finding("compaction", "the client compacted the history"))
        if sent.tap.cleared_tokens:
            record.findings.append(structs.replace(CLEARED_BY_THE_SERVER, weak=True))
        record.summed = bool(_SERVER_CALL.search(before.logged.reply))
        record.ended_in_passing_text = any(last.role == "system" and not last.markable for last in old.history[-1:])
        step.changes = as_changes(record.findings)
        miss = step.miss = diagnose(record)
        if sent.paid.first.read >= before.paid.last.cached:
            before.read_at = sent.logged.started
        if miss:
            note_the_rebase(miss, row)

    def _file(self, sent: _Sent, step: ExplainedRequest, before: _Sent | None) -> ExplainedConversation:
        """A side request that echoes a conversation is kept out of it, but a request that follows it is not."""
        home = before.conversation if before else None
        conversation = None if sent.side else home
        if conversation is None:
            stem = PurePath(sent.logged.source).stem
            self._named[stem] += 1
            conversation = ExplainedConversation(f"{stem}#{self._named[stem]}", source=sent.logged.source)
            agent = "x-claude-code-agent-id" in sent.logged.headers
            conversation.kind = "side" if sent.side else "subagent" if agent else "main"
            conversation.defers_its_tools = bool(sent.request.tools.deferred)
            conversation.is_on_a_subscription = bool(sent.past and sent.past.call.is_on_a_subscription)
            self.conversations.append(conversation)
        sent.conversation = home or conversation
        conversation.steps.append(step)
        return conversation


def _echoes_in(run: list[_Sent]) -> list[Echo | None]:
    dead_ends = {index for index, sent in enumerate(run) if sent.failed or sent.side}
    compacted = {index for index, sent in enumerate(run) if _COMPACTED in sent.logged.headers}
    echoes = find_echoes([sent.request for sent in run], dead_ends, compacted)
    echoes = [
        echo if echo and _may_answer(sent, run[echo.parent], echo) else None
        for sent, echo in zip(run, echoes, strict=True)
    ]
    is_pair_of_files = len(run) == 2 and run[0].logged.source != run[1].logged.source
    if is_pair_of_files and run[0].logged.bare:
        # The user named two bodies in order to compare them, however little they share.
        echoes[1] = echoes[1] or Echo(0, -1)
    return echoes


def _may_answer(sent: _Sent, earlier: _Sent, echo: Echo) -> bool:
    """Sessions that open with the same examples resemble each other. A logged reply of text tells them apart."""
    request, tap = sent.request, earlier.tap
    if echo.turn < 0 or not tap.has_content or tap.clues or tap.reply is None:
        return True
    extends_it = request.prefix(echo.turn) == earlier.request.prefix(earlier.request.end)
    return extends_it or request.compacted_at >= 0 or any(message.reply == tap.reply for message in request.messages)


def _runs(logs: list[list[_Sent]]) -> list[list[_Sent]]:
    """Logs with times share one cache, and so do single bodies. Any other log is taken alone."""
    timed: list[_Sent] = []
    bodies: list[_Sent] = []
    alone = []
    for log in logs:
        if all(sent.logged.started is not None for sent in log):
            timed += log
        elif len(log) == 1 and log[0].logged.bare:
            bodies += log
        else:
            alone.append(log)
    return [run for run in (sorted(timed, key=lambda sent: sent.logged.started or 0), bodies, *alone) if run]


def _as_reply(echo: bytes | None) -> bytes:
    return encode({"content": blocks_of(decode(echo).get("content"))}) if echo else b""


def _in_full(body: bytes, threads: dict[str, _Sent]) -> bytes:
    """A thread's continuation sends only its new messages, and the server puts the rest before them."""
    fields = fields_of(body)
    thread = decode(fields["thread"]) if "thread" in fields else None
    if not thread or thread.get("type") != "continue":
        return body
    held = threads.get(thread.get("previous_message_id")) or threads.get("")
    if not held:
        return body
    content = decode(held.logged.reply).get("content") if is_whole(held.logged.reply) else None
    reply = {"role": "assistant", "content": content or "(not logged)"}
    messages = [*held.request.fields["messages"], reply, *items_of(fields["messages"])]
    return encode({**held.request.fields, **fields, "messages": messages})


def _previous_message(request: Request) -> str | None:
    named = request.option("diagnostics", "previous_message_id")
    return named if isinstance(named, str) and named else None
