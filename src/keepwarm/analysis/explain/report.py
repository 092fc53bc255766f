"""The result of `explain`, whatever the source. Every string in it may hold untrusted text."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct, field, structs, to_builtins

from keepwarm.api.tools import Tool
from keepwarm.api.usage import Usage
from keepwarm.rewrite.state import Change

Cause = Literal[  # Where several apply, the earliest names the miss.
    "refused",
    "rebased",
    "model_changed",
    "compaction",
    "tool_added",
    "tool_removed",
    "tool_changed",
    "tool_order",
    "first_deferred_tool",
    "betas_changed",
    "system_changed",
    "parameter_changed",
    "history_changed",
    "marker_changed",
    "no_marker",
    "lookback",
    "expired",
    "simultaneous_write",
    "prefix_not_shared",
    "unknown",
]
# Narrower kinds of miss, each with a cure of its own.
Topic = Literal[
    "",
    "tools_differ",  # between conversations, as are the next three
    "system_differs",
    "messages_differ",
    "messages_shared",  # They begin alike, but no entry ends there.
    "edited_by_the_server",
    "not_recognised",  # keepwarm could not prove that a request went on with its own conversation.
    "side_call",  # It borrows a history for a job of its own, such as a summary.
]


class Miss(Struct, kw_only=True, gc=False):
    conversation: str = ""
    request: int = 0  # its index in the conversation
    cause: Cause
    inferred: bool  # the cause is a guess
    detail: str  # one line: the first place that differs
    lost_tokens: int
    cost_usd: float | None  # over the price of a read; None if the model is unpriced
    fix: str
    diff: str = ""  # lines that begin with "- " or "+ "
    api_reason: str | None = None  # the API's `cache_miss_reason`
    emulated: bool = False  # the tokens come from the cache model, since no response was logged
    behind_tokens: int = 0  # of the lost ones, those that only moving what differs could have saved
    labels: dict[str, str] = {}
    topic: Topic = ""
    place: str = ""  # the tool, parameter, system line or message that differs
    reason: str = ""  # the code of the reason, if keepwarm rebased or would have


class ExplainedRequest(Struct, array_like=True, gc=False):
    """One request."""

    model: str
    started: float | None  # Unix time
    usage: Usage | None  # summed over the billed passes; None if it failed or is still running
    cost_usd: float | None  # None if unpriced, or without usage
    miss: Miss | None = None
    changes: tuple[Change, ...] = ()  # since the request that it follows, whether or not they cost anything
    tools: tuple[Tool, ...] | None = None  # in force, where known
    row: int | None = None  # its id in the ledger
    emulated: bool = False
    labels: dict[str, str] | None = None
    saved_usd: float | None = None  # an estimate: what keepwarm saved, or outside its own arm would have

    def has_labels(self, wanted: Mapping[str, str]) -> bool:
        return wanted.items() <= (self.labels or {}).items()


class Notice(Struct, frozen=True):
    """Something that will cost later, or that the figures leave out."""

    kind: Literal[
        "volatile_tool",
        "volatile_prompt",
        "mcp_not_deferred",
        "under_minimum",
        "repeated_compaction",
        "unpriced",
        "unread",
    ]
    detail: str
    fix: str
    conversation: str = ""  # the first that shows it


class ExplainedConversation(Struct):
    id: str
    kind: Literal["main", "subagent", "side"] = "main"
    source: str = ""  # the file, or the store
    steps: list[ExplainedRequest] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)
    arm: str | None = None  # in the ledger
    refreshes: list[ExplainedRequest] = field(default_factory=list)  # keep-alive calls: they cost, but are not requests
    leaves_the_lifetime_to_keepwarm: bool = False  # so any one-hour entries were keepwarm's choice
    defers_its_tools: bool = False  # The client does, without keepwarm.
    is_on_a_subscription: bool = False  # so keepwarm only ever observes it

    @property
    def misses(self) -> list[Miss]:
        return [step.miss for step in self.steps if step.miss]

    @property
    def cost_usd(self) -> float | None:
        return _cost(self.steps + self.refreshes)

    @property
    def saved_usd(self) -> float | None:
        return _known_total([step.saved_usd for step in self.steps + self.refreshes])

    @property
    def awaits_keepwarm(self) -> bool:
        """Whether keepwarm could act on it and did not. A holdout and a subscription are meant to go untouched."""
        return self.arm in (None, "observe") and not self.is_on_a_subscription

    @property
    def labels(self) -> dict[str, str]:
        """Of its newest request."""
        return (self.steps[-1].labels if self.steps else None) or {}

    def number_misses(self) -> None:
        for index, step in enumerate(self.steps):
            if step.miss:
                step.miss.conversation, step.miss.request, step.miss.labels = self.id, index, step.labels or {}

    def only(self, labels: Mapping[str, str]) -> "ExplainedConversation":
        steps, refreshes = ([step for step in each if step.has_labels(labels)] for each in (self.steps, self.refreshes))
        return structs.replace(self, steps=steps, refreshes=refreshes)


class CauseTotal(Struct):
    cause: Cause
    misses: int = 0
    lost_tokens: int = 0
    cost_usd: float | None = None  # None if every one is unpriced


class LabelTotal(Struct):
    label: str  # NAME=VALUE
    requests: int = 0
    cost_usd: float = 0
    lost_usd: float = 0


class PauseCosts(Struct):
    """What pauses cost, and the whole bill as it would have been under each way of bridging them. Estimates."""

    pauses: int = 0  # of five minutes or more, after which the conversation went on
    over_an_hour: int = 0
    lost_usd: float = 0.0  # on entries that expired, and on refreshes
    actual_usd: float = 0.0
    five_minutes_usd: float = 0.0
    one_hour_usd: float = 0.0
    keep_alive_usd: float = 0.0  # with five-minute entries
    refreshes: int = 0  # the most that keep-alive would send in a pause; 0 if any would have lost money


class Damage(Struct):
    """Lines of one file that could not be read."""

    path: str
    count: int = 0
    first_line: int = 0
    reason: str = ""  # if they are whole, but hold something that cannot be explained

    def note(self, line: int, reason: str = "") -> None:
        self.reason = self.reason or reason
        self.count, self.first_line = self.count + 1, min(self.first_line or line, line)


class Report(Struct):
    requests: int
    usage: Usage
    cost_usd: float | None  # of the priced requests; None if there are only unpriced ones
    misses: list[Miss]  # dearest first
    causes: list[CauseTotal]  # dearest first
    warnings: list[Notice]
    conversations: list[ExplainedConversation]
    unpriced: dict[str, int]  # requests by model
    emulated_requests: int
    saved_usd: float | None  # an estimate, from the ledger
    would_save_usd: float | None  # an estimate, for traffic that keepwarm did not change
    pauses: PauseCosts | None = None
    altered_conversations: int | None = None  # live ones in the whole store; None for logs
    damaged: list[Damage] = field(default_factory=list)
    skipped_files: list[str] = field(default_factory=list)  # in a folder, and of no known format
    labels: list[LabelTotal] = field(default_factory=list)  # the largest loss first

    @classmethod
    def of(cls, conversations: list[ExplainedConversation]) -> "Report":
        steps = [step for conversation in conversations for step in conversation.steps + conversation.refreshes]
        unpriced = Counter([step.model for step in steps if step.cost_usd is None and step.usage])
        misses = sorted([step.miss for step in steps if step.miss], key=_dearest_first)
        warnings = {(w.kind, w.detail): w for c in reversed(conversations) for w in reversed(c.warnings)}
        return cls(
            requests=sum(len(conversation.steps) for conversation in conversations),
            usage=_total([step.usage for step in steps if step.usage]),
            cost_usd=_cost(steps),
            misses=misses,
            causes=_by_cause(misses),
            warnings=[*_unpriced_warnings(unpriced), *reversed(warnings.values())],
            conversations=conversations,
            unpriced=dict(unpriced),
            emulated_requests=sum(map(attrgetter("emulated"), steps)),
            saved_usd=_known_total([each.saved_usd for each in conversations if each.arm == "keepwarm"]),
            would_save_usd=_known_total([each.saved_usd for each in conversations if each.arm != "keepwarm"]),
            labels=_by_label(conversations),
        )

    def missed_steps(self) -> Iterator[tuple[ExplainedRequest, Miss]]:
        return ((step, step.miss) for each in self.conversations for step in each.steps if step.miss)

    def only(self, labels: Mapping[str, str]) -> "Report":
        """The requests that have all of these labels. They were explained among the others, whose cache they share."""
        if not labels:
            return self
        narrowed = (conversation.only(labels) for conversation in self.conversations)
        return Report.of([conversation for conversation in narrowed if conversation.steps])

    def to_json(self) -> dict[str, Any]:
        """What `explain --json` prints."""
        totals = {
            "requests": self.requests,
            "input_tokens": self.usage.input,
            "cache_read_tokens": self.usage.read,
            "cache_write_tokens": self.usage.written,
            "output_tokens": self.usage.output,
        }
        conversations = [
            {"id": c.id, "kind": c.kind, "source": c.source, "requests": len(c.steps), "cost_usd": c.cost_usd}
            | {"labels": c.labels}
            for c in self.conversations
        ]
        rest = structs.asdict(self) | {"conversations": conversations}
        del rest["usage"]
        return totals | dict(to_builtins(rest)) | {"damaged_lines": sum(damage.count for damage in self.damaged)}


def cost_of(misses: Iterable[Miss]) -> float:
    return sum((miss.cost_usd or 0 for miss in misses), 0.0)


def _known_total(amounts: list[float | None]) -> float | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known, 0.0) if known else None


def _cost(steps: list[ExplainedRequest]) -> float | None:
    """Of the priced requests. It is None if all that were answered are unpriced."""
    costs = [step.cost_usd for step in steps if step.usage or step.cost_usd is not None]
    return _known_total(costs) if costs else 0.0


def _total(usages: list[Usage]) -> Usage:
    uncached = read = write_5m = write_1h = output = 0
    for usage in usages:
        uncached += usage.input
        read += usage.read
        write_5m += usage.write_5m
        write_1h += usage.write_1h
        output += usage.output
    return Usage(uncached, read, write_5m, write_1h, output)


def _dearest_first(item: Miss | CauseTotal) -> tuple[float, int]:
    return -(item.cost_usd or 0), -item.lost_tokens


def _by_cause(misses: list[Miss]) -> list[CauseTotal]:
    totals: dict[Cause, CauseTotal] = {}
    for miss in misses:
        total = totals.setdefault(miss.cause, CauseTotal(miss.cause))
        total.misses += 1
        total.lost_tokens += miss.lost_tokens
        if miss.cost_usd is not None:
            total.cost_usd = (total.cost_usd or 0) + miss.cost_usd
    return sorted(totals.values(), key=_dearest_first)


def _by_label(conversations: list[ExplainedConversation]) -> list[LabelTotal]:
    totals: dict[tuple[str, str], LabelTotal] = {}
    requests = [(step, 1) for each in conversations for step in each.steps if step.labels]
    refreshes = [(step, 0) for each in conversations for step in each.refreshes]
    for step, count in requests + refreshes:
        for pair in (step.labels or {}).items():
            total = totals.get(pair) or totals.setdefault(pair, LabelTotal("=".join(pair)))
            total.requests += count
            total.cost_usd += step.cost_usd or 0
            total.lost_usd += (step.miss and step.miss.cost_usd) or 0
    return sorted(totals.values(), key=lambda total: (-total.lost_usd, -total.cost_usd))


def _unpriced_warnings(unpriced: Counter[str]) -> Iterator[Notice]:
    for model, count in unpriced.items():
        detail = f"{model or 'An unnamed model'} is unpriced, so the dollars leave out {count:,} of the requests."
        yield Notice("unpriced", detail, "Give its prices under [models] in keepwarm.toml.")
