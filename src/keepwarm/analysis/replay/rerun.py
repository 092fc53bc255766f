"""The client's recorded requests, put through the real engine again on a store of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import structs

from keepwarm.analysis.replay.recorded import Recorded
from keepwarm.api.request import Request
from keepwarm.api.tools import Tool
from keepwarm.engine import Call, Engine, Exchange, endpoint_of
from keepwarm.engine.call import SIDE_REQUEST_HEADER, USER_HEADER
from keepwarm.planner.lineage import Owner
from keepwarm.policy.enforcing import SERVER
from keepwarm.policy.governor import Governor, Review
from keepwarm.settings import Settings
from keepwarm.store.database import Database
from keepwarm.store.ledger import Arm, Row
from keepwarm.store.turns import Turns

_STALE_THINKING = b"Invalid `signature` in `thinking` block. The block is bound to a different conversation."


class _AsRuled(Governor):
    """Gives the rulings of the time, whatever the policy and the operators say today."""

    declared: Mapping[str, Tool] = {}
    withdrawn: frozenset[str] = frozenset()
    swapped: Mapping[str, Tool] = {}

    def review(self, wanted: Sequence[Tool], **_: Any) -> Review:
        replaced: dict[str, Tool | None] = {}
        latest = {tool.name: tool for tool in wanted}
        for tool in (each for each in wanted if each.kind != SERVER):
            sent = self.declared.get(tool.name) if latest[tool.name] is tool else tool
            sent = sent and self.swapped.get(tool.name, sent)
            if sent is None or sent.digest != tool.digest:
                replaced[tool.digest] = sent and sent.with_deferral(tool.deferred)
        return Review(replaced, self.withdrawn - {tool.digest for tool in self.swapped.values()}, ())


class Rerun(Engine):
    """What depended on chance, the clock or other conversations is taken from the recorded row."""

    def __init__(
        self, settings: Settings, scratch: Database, source: Database, arm: Arm | None, tools: Mapping[str, Tool]
    ) -> None:
        settings = structs.replace(settings, observe=False, record=False, keep_alive=False)
        super().__init__(settings, scratch, lambda: self._row.started)
        self.recorder.listeners.clear()
        self._governor = self._rulings = _AsRuled(scratch, settings)
        self._rulings.swapped, self._forced_arm = tools, arm
        self._turns = Turns(source)
        self._decisions = source.rows(
            """SELECT at, digest, outcome FROM tool_log
            WHERE outcome IN ('approved', 'restored', 'rejected', 'rolled back') ORDER BY id"""
        )
        self.ids: dict[int | None, int] = {}  # the scratch store's row for each recorded one

    def begin(self, recorded: Recorded) -> Exchange:
        row, envelope = recorded.row, recorded.envelope
        self._row: Row = row
        verdicts = {digest: outcome for at, digest, outcome in self._decisions if at <= row.started}
        self._rulings.withdrawn = frozenset(d for d, said in verdicts.items() if said in ("rejected", "rolled back"))
        self._rulings.declared = {tool.name: tool for tool in self._turns.tools(row.tools)[1]} if row.tools else {}
        self._enforcing = self._rulings.enforcing and row.arm != "observe" and row.trace is not None
        headers = {
            "x-api-key": "replay",
            "anthropic-beta": ",".join(envelope.betas),
            SIDE_REQUEST_HEADER: str(envelope.side_request),
        }
        headers |= {USER_HEADER: str(row.user_id)} if envelope.names_user else {}
        _, model = endpoint_of("POST", envelope.path) or (None, None)
        untouchable = None if row.trace else row.reason
        call = Call(
            recorded.request, headers, "replay", envelope.platform, "messages", model, envelope.path, untouchable
        )
        call.fallbacks, self._envelope = envelope.fallbacks, envelope
        exchange = self.open(call)
        # Thinking that a rebase made stale stays valid if other settings carry the change instead.
        recorded_text_settings = envelope.settings.get("instructions"), tuple(envelope.settings.get("volatile", ()))
        has_other_settings = recorded_text_settings != (self.settings.instructions, self.settings.volatile)
        is_spared = has_other_settings and (row.action, exchange.action) == ("rebased", "carried")
        if not is_spared and any(change.kind == "thinking_stripped" for change in row.change_list):
            exchange.retry(400, _STALE_THINKING)
        return exchange

    def end(self, exchange: Exchange, recorded: Recorded) -> None:
        """It is shown the recorded reply, since that is what the client's next request echoes."""
        exchange.status = recorded.row.status or 200
        if recorded.reply.lstrip().startswith(b"{"):
            exchange.see_body(recorded.reply)
        else:
            exchange.see_chunk(recorded.reply)
        exchange.finish()
        if exchange.row:
            self.ids[recorded.row.id] = exchange.row.id

    def refresh(self, row: Row) -> None:
        copy = structs.replace(row, id=0, parent=self.ids.get(row.parent))
        self.ledger.begin(copy, None, ())
        self.ledger.finish(copy)

    def _place(self, call: Call, request: Request) -> Any:
        placed = super()._place(call, request)
        inputs, setbacks = placed.inputs, self._envelope.setbacks
        inputs.late_betas, inputs.rejected, inputs.missing = (
            self._envelope.late_betas,
            setbacks.rejected,
            setbacks.missing,
        )
        inputs.force_rebase, inputs.state_was_lost = (
            inputs.force_rebase or setbacks.force_rebase,
            setbacks.state_was_lost,
        )
        return placed

    def _arm(self, inherited: str | None) -> Arm:
        return self._forced_arm or self._row.arm

    def _recent_head(self, request: Request, owner: Owner, now: float) -> tuple[Tool, ...]:
        tools = self._turns.state(self._row.state).tools if self._row.state else ()
        head = tuple(tool for tool in tools if not tool.deferred)
        return head if {tool.digest for tool in head} == {tool.digest for tool in request.tools.loaded} else ()
