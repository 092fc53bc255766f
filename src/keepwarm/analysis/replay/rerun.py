"""The client's recorded requests again. What depended on chance or on other conversations is as it was then."""

from collections.abc import Mapping

from msgspec import structs

from keepwarm.analysis.rehearsal import Rehearsal, changed
from keepwarm.analysis.replay.recorded import Recorded
from keepwarm.api.codec import decode, encode
from keepwarm.api.tools import Tool
from keepwarm.bedrock.routes import route_of
from keepwarm.cost.reconcile import reconcile
from keepwarm.engine import Call, Exchange, Intent, endpoint_of
from keepwarm.engine.apply_policy import apply_policy, as_reviewed
from keepwarm.engine.stages import BEFORE_SENDING
from keepwarm.policy.enforcing import SERVER, definitions
from keepwarm.policy.governor import Review
from keepwarm.rewrite.recovery import STRIPPED
from keepwarm.settings import Settings
from keepwarm.stage.call import FLUSH_HEADER, SIDE_REQUEST_HEADER, USER_HEADER
from keepwarm.stage.services import Services
from keepwarm.stage.transport import Send
from keepwarm.store import queries, versions
from keepwarm.store.base import Database
from keepwarm.store.ledger import Arm, Row
from keepwarm.store.prefixes import Prefixes
from keepwarm.store.turns import Turns


class Rerun:
    def __init__(
        self, settings: Settings, scratch: Database, source: Database, arm: Arm | None, tools: Mapping[str, Tool]
    ) -> None:
        as_it_was = (self._as_ruled, self._as_it_stood)
        stages = [each for stage in BEFORE_SENDING for each in (as_it_was if stage is apply_policy else [stage])]
        self._rehearsal = Rehearsal(changed(settings, observe=False, keep_alive=False), scratch, stages)
        self._forced_arm, self._swapped, self._turns = arm, tools, Turns(source)
        self._decisions = queries.decisions_in_order(source)
        self.ids: dict[int | None, int] = {}  # the scratch store's row for each recorded one
        self._entries: dict[int | None, tuple[Prefixes, Mapping[int, int]]] = {}  # what a refresh of each renews

    def send(self, recorded: Recorded, upstream: Send) -> Exchange:
        self._recorded, row, envelope = recorded, recorded.row, recorded.envelope
        headers = {
            "x-api-key": "replay",
            "anthropic-beta": ",".join(envelope.betas),
            SIDE_REQUEST_HEADER: str(envelope.side_request),
            FLUSH_HEADER: str(envelope.flushes),
        }
        headers |= {USER_HEADER: str(row.user_id)} if envelope.names_user else {}
        _, model = endpoint_of("POST", envelope.path) or (None, None)
        model = on_bedrock.model if (on_bedrock := route_of(envelope.path)) else model
        call = Call(recorded.request, headers, "replay", envelope.platform, "messages", model, envelope.path)
        call.fallbacks, call.untouchable = envelope.fallbacks, None if row.trace else row.reason
        engine = self._rehearsal.engine
        engine.enforcing = engine.governor.enforcing and row.arm != "observe" and row.trace is not None
        exchange = self._rehearsal.send(call, row.started, upstream)
        if exchange.row:
            self.ids[row.id] = exchange.row.id
        if exchange.intent and exchange.intent.prefixes:
            self._entries[row.id] = exchange.intent.prefixes, exchange.renewable
        return exchange

    def refresh(self, row: Row) -> None:
        ledger, copy = self._rehearsal.engine.ledger, structs.replace(row, id=0, parent=self.ids.get(row.parent))
        ledger.begin(copy, None, ())
        ledger.finish(copy)
        if row.read_tokens and row.parent in self._entries:
            prefixes, lifetimes = self._entries[row.parent]
            prefixes.refresh(lifetimes, row.started)

    def _is_as_recorded(self, settings: Settings) -> bool:
        """Choices that were made under other settings, or for other tools, do not carry over."""
        then = self._recorded.envelope.settings
        now = decode(encode({name: getattr(settings, name) for name in then}))
        return now == then and not (self._forced_arm or self._swapped)

    def _as_ruled(self, services: Services, intent: Intent) -> Intent:
        """The rulings of the time, whatever the policy and the operators say today."""
        row, wanted = self._recorded.row, definitions(intent.inputs.request)[0]
        if intent.inputs.request.thread == "continue":
            return intent
        declared = {tool.name: tool for tool in self._turns.tools(row.tools)[1]} if row.tools else {}
        latest, replaced = {tool.name: tool for tool in wanted}, dict[str, Tool | None]()
        for tool in (each for each in wanted if each.kind != SERVER):
            sent = declared.get(tool.name) if latest[tool.name] is tool else tool
            sent = sent and self._swapped.get(tool.name, sent)
            if sent is None or sent.digest != tool.digest:
                replaced[tool.digest] = sent and sent.with_deferral(tool.deferred)
        verdicts = {digest: outcome for at, digest, outcome in self._decisions if at <= row.started}
        withdrawn = frozenset(digest for digest, said in verdicts.items() if said in versions.WITHDRAWN)
        withdrawn -= {tool.digest for tool in self._swapped.values()}
        return as_reviewed(services, intent, Review(replaced, withdrawn, ()), services.enforcing)

    def _as_it_stood(self, services: Services, intent: Intent) -> Intent:
        row, envelope, inputs = self._recorded.row, self._recorded.envelope, intent.inputs
        arm, parent = self._forced_arm or row.arm, inputs.parent
        if parent and intent.match:
            changed_arms = (intent.match.candidate.arm == "keepwarm") != (arm == "keepwarm")
            parent = structs.replace(parent, bypassed=intent.match.bypassed or changed_arms)
        head = tuple(tool for tool in self._turns.state(row.state).tools if not tool.deferred) if row.state else ()
        same_tools = {tool.digest for tool in head} == {tool.digest for tool in inputs.request.tools.loaded}
        inputs = structs.replace(
            inputs,
            parent=parent,
            recent_head=head if same_tools and parent is None else (),
            late_betas=envelope.late_betas,
            leaves_thinking_behind=envelope.leaves_thinking_behind,
            **structs.asdict(envelope.setbacks),
        )
        choices = envelope.choices if self._is_as_recorded(services.settings) else None
        intent = structs.replace(intent, inputs=inputs, arm=arm, recorded_choices=choices)
        if not any((change.kind, change.outcome) == (STRIPPED.kind, STRIPPED.outcome) for change in row.change_list):
            return intent
        # Thinking that a rebase made stale stays valid if other settings carry the change instead.
        then = envelope.settings.get("instructions"), tuple(envelope.settings.get("volatile", ()))
        has_other_settings = then != (services.settings.instructions, services.settings.volatile)
        if has_other_settings and (row.action, reconcile(inputs).action) == ("rebased", "carried"):
            return intent
        stripped = structs.replace(inputs, strip_thinking=True)
        return structs.replace(intent, inputs=stripped, notes=(*intent.notes, STRIPPED))
