"""Whether a request missed, and which of the things that changed is to blame. Every source ends up here."""

from collections.abc import Sequence
from typing import get_args

from msgspec import Struct, structs

from keepwarm.analysis.explain.billing import loss_usd
from keepwarm.analysis.explain.report import Cause, Miss, Topic
from keepwarm.api.bill import Bill
from keepwarm.api.limits import LIFETIME_SECONDS, LOOKBACK
from keepwarm.api.profiles import Model
from keepwarm.api.usage import Usage, cost_usd
from keepwarm.rewrite.state import Change
from keepwarm.text import shorten

CAUSES: tuple[Cause, ...] = get_args(Cause)
TOOL_CAUSES: tuple[Cause, ...] = ("tool_changed", "tool_added", "tool_removed", "tool_order", "first_deferred_tool")
NOISE_TOKENS = 100  # the API's own framing moves by up to this much between requests
WORTH_A_MARKER = 1024  # uncached tokens that are sent again
_API_REASONS: dict[str | None, tuple[Cause, ...]] = {
    "model_changed": ("model_changed",),
    "tools_changed": TOOL_CAUSES,
    "system_changed": ("system_changed",),
    "messages_changed": ("history_changed", "compaction"),
}
FIXES: dict[Cause, str] = {
    "refused": "Send back thinking and tool references with the prompt that they came with, and at most four markers.",
    "rebased": "keepwarm chose this miss, because it expected keeping the cache to cost more.",
    "model_changed": "Each model has its own cache. Switch at the start of a task, or give the work to a subagent.",
    "compaction": "Compaction rewrites the history once. Do it between tasks, and keep tools and system as they are.",
    "tool_added": "Declare the tool from the first request on, with defer_loading if it is seldom needed.",
    "tool_removed": "Leave the tool listed, and refuse its calls.",
    "tool_changed": "Keep each definition fixed for a conversation, and put values that change in a message.",
    "tool_order": "Send tools, and the keys of their schemas, in a fixed order. keepwarm does this for you.",
    "first_deferred_tool": "Declare one deferred tool from the first request on.",
    "betas_changed": "Send the same anthropic-beta values from the first request on.",
    "system_changed": "Keep the system prompt fixed, and say what changed in a later message.",
    "parameter_changed": "Keep thinking, effort, tool_choice, speed and output format fixed within a conversation.",
    "history_changed": "Only append to messages. If you must trim or edit them, do it rarely and all at once.",
    "marker_changed": "Choose the markers' lifetime and scope at the first request, and keep them.",
    "no_marker": 'Set a top-level cache_control of {"type": "ephemeral"}, or let keepwarm place the markers.',
    "lookback": f"A marker looks back {LOOKBACK} blocks. Also mark the last block sent before, as keepwarm does.",
    "expired": "A one-hour lifetime or keep_alive bridges a pause. `keepwarm advise` says whether that would pay.",
    "simultaneous_write": "Let one request begin its response before the rest start. keepwarm holds them for you.",
    "prefix_not_shared": "Mark the end of what conversations share, as keepwarm does, and give them the same betas "
    "and thinking settings.",
    "unknown": "Send `diagnostics` with each request, or run behind `keepwarm serve --observe`, to see what differs.",
}
# On a model that takes changes in the middle of a conversation.
_CARRIED_BY_KEEPWARM: dict[Cause, str] = {
    "tool_added": " Or run behind keepwarm, which adds the tool and keeps the cache.",
    "tool_removed": " Or run behind keepwarm, which takes the tool away and keeps the cache.",
    "tool_changed": " Or run behind keepwarm, which sends the new definition and keeps the cache.",
    "first_deferred_tool": " keepwarm does this for you.",
    "system_changed": " keepwarm does this for added text and clocks, and for text that you list under `volatile`.",
}
_STILL_LEARNING = "keepwarm marks a history once it expects it to be read again. A marker of your own says so at once."
_LOST_A_BET = 'In this application most such writes are never read. To pay for them all the same, set markers = "keep".'
_REFUSALS: dict[str | None, tuple[str, str]] = {
    "refused_thinking": (
        "thinking that no longer fits the prompt before it",
        'Leave the prompt before a thinking block as it was, or drop the block. stale_thinking = "strip" does that.',
    ),
    "refused_signature": (
        "thinking that did not come back as the API gave it",
        "Store each thinking block whole, with its signature, and send it back unchanged. Leave out any block whose "
        "signature is lost.",
    ),
    "refused_markers": (
        "the request's markers",
        "Send at most four markers, the one-hour ones first, and none on empty text or thinking. keepwarm drops a "
        "fifth, and moves one from a block that cannot take it.",
    ),
    "refused_references": (
        "a reference to a tool that the request does not declare",
        "Keep every tool that the history refers to in `tools`, deferred if need be.",
    ),
}


class Finding(Struct, frozen=True):
    """Something that can explain a miss."""

    cause: Cause
    detail: str
    diff: str = ""
    name: str = ""  # of the tool or parameter
    inferred: bool = False
    fix: str = ""
    weak: bool = False  # it should have kept the cache, so it is blamed only if nothing else can be
    topic: Topic = ""


CLEARED_BY_THE_SERVER = Finding(
    "history_changed",
    "context_management cleared earlier blocks",
    fix="Have context_management keep all thinking, and clear results seldom, with `clear_at_least` or a high trigger.",
    topic="edited_by_the_server",
)
THINKING_DROPPED = Finding(
    "history_changed",
    "the API dropped earlier thinking",
    fix="Move to a model that keeps earlier thinking: this one drops it at each new user turn.",
    topic="edited_by_the_server",
)
_SIDE_CALL = Finding(
    "system_changed",
    "a call for another job, such as a summary, sent the conversation's history under other tools and another prompt",
    fix="Send such a call with the conversation's own tools and system prompt, and put its instructions in a last "
    "user message.",
    topic="side_call",
)


def summarised(messages_before: int, messages_now: int) -> Finding:
    detail = f"the history was replaced by a summary: {messages_before} messages became {messages_now}"
    return Finding("compaction", detail, inferred=True)


def as_changes(findings: Sequence[Finding]) -> tuple[Change, ...]:
    return tuple(Change(f.cause, "forwarded", f.name, f"{f.detail}\n{f.diff}".strip()) for f in findings if not f.weak)


class Record(Struct, gc=False):
    """An answered request beside the one that it follows. The ledger, logs and transcripts all yield these."""

    paid: Bill
    model: Model
    before: Usage  # of the earlier request
    idle: float | None  # seconds from start to start
    lifetime: int  # of the earlier request's entry
    findings: list[Finding]
    api_reason: str | None = None
    emulated: bool = False  # no response was logged, so `paid` comes from the cache model
    seen: bool = True  # the prompts were compared, so no findings means no change
    summed: bool = False  # a server tool ran, so `before` may be an average of several passes
    by_keepwarm: bool = False  # keepwarm chose the markers, and leaves out those that it expects to go unread
    ended_in_passing_text: bool = False  # a turn-scoped message, which is never cached and is gone now
    dropped_marker: str = ""  # the ledger's note, if keepwarm took the client's marker off the earlier request
    abandoned_head: int | None = None  # for a side call, the tokens of the tools and prompt that it went without


def lost_tokens(before: Usage, now: Usage) -> int:
    """Of what was cached, how much was paid for again."""
    return max(0, min(before.cached, now.prompt) - now.read)


def may_have_missed(before: Usage, now: Usage) -> bool:
    """A quick test that clears most requests."""
    return now.read < before.read + before.write_5m + before.write_1h or before.input >= WORTH_A_MARKER


def diagnose(record: Record) -> Miss | None:
    if record.abandoned_head is not None:
        return _side_call(record, record.abandoned_head)
    paid, model, before, now = record.paid, record.model, record.before, record.paid.first
    api_reason, emulated = record.api_reason, record.emulated
    findings = sorted(record.findings, key=_rank)
    changes = [finding for finding in findings if not finding.weak]
    lost, least = lost_tokens(before, now), max(WORTH_A_MARKER, model.min_cacheable_tokens)
    if lost > (0 if changes and record.seen else NOISE_TOKENS):
        blamed = _blame(record, findings)
        # A prompt that extends another cannot be shorter, so then the earlier figures were a sum of several passes.
        before_was_a_sum = record.summed or (record.seen and now.prompt < before.prompt)
        if blamed.cause == "unknown" and now.read and before_was_a_sum:
            return None
    elif emulated and changes and not before.cached:
        blamed = structs.replace(changes[0], detail=f"{changes[0].detail} (nothing was cached yet)")
    elif record.by_keepwarm and changes and (lost := min(before.prompt, now.prompt) - now.read) >= least:
        blamed = _blame(record, findings)
    elif record.dropped_marker and (lost := _resent(record) - now.read) >= least:
        blamed = Finding("rebased", f"on the request before, keepwarm {record.dropped_marker}", fix=_LOST_A_BET)
    elif (lost := _resent(record) - now.cached) >= least:
        where = "no marker covered the last" if before.cached else "no marker cached the"
        blamed = Finding(
            "no_marker", f"{where} {before.input:,} tokens of the request before", inferred=not record.seen
        )
        blamed = structs.replace(blamed, fix=_STILL_LEARNING) if record.by_keepwarm else blamed
    else:
        return None
    return structs.replace(priced_miss(blamed, lost, paid, model), api_reason=api_reason, emulated=emulated)


def _side_call(record: Record, head: int) -> Miss | None:
    """Under the conversation's head it would have read the history, but it would have paid to read that head too."""
    paid, model, has_expired = record.paid, record.model, (record.idle or 0) >= record.lifetime
    lost = min(record.before.cached - head, paid.first.prompt - paid.first.read)
    if has_expired or lost < WORTH_A_MARKER:
        return None
    miss = structs.replace(priced_miss(_SIDE_CALL, lost, paid, model), emulated=record.emulated)
    if miss.cost_usd is None:
        return miss
    miss.cost_usd -= cost_usd(Usage(read=head), model, paid.terms) or 0
    return miss if miss.cost_usd > 0 else None


def priced_miss(blamed: Finding, lost: int, paid: Bill, model: Model) -> Miss:
    by_keepwarm = _CARRIED_BY_KEEPWARM.get(blamed.cause, "") if model.system_messages else ""
    return Miss(
        cause=blamed.cause,
        inferred=blamed.inferred,
        detail=blamed.detail,
        lost_tokens=lost,
        cost_usd=loss_usd(lost, paid, model),
        fix=blamed.fix or FIXES[blamed.cause] + by_keepwarm,
        diff=blamed.diff,
        topic=blamed.topic,
        place=blamed.name,
    )


def refusal(topic: str | None, words: str = "") -> Miss | None:
    """`topic` is a `Complaint.topic`. A refused request costs nothing, but the agent got no answer."""
    if topic not in _REFUSALS:
        return None
    what, fix = _REFUSALS[topic]
    detail = f"the API refused {what}{words and ': '}{shorten(words.strip(), 200)}"
    return Miss(cause="refused", inferred=False, detail=detail, lost_tokens=0, cost_usd=0, fix=fix, api_reason=topic)


def _rank(finding: Finding) -> tuple[bool, int]:
    """Tool changes keep the order in which they were found, which is the prompt's."""
    return finding.weak, CAUSES.index("tool_added" if finding.cause in TOOL_CAUSES else finding.cause)


def _resent(record: Record) -> int:
    """Tokens that both requests had, close enough together for a marker to have paid."""
    would_have_expired = (record.idle or 0) >= LIFETIME_SECONDS["5m"]
    sizes_are_comparable = not record.ended_in_passing_text and record.paid.first.prompt >= record.before.prompt
    return record.before.prompt if sizes_are_comparable and not would_have_expired else 0


def _blame(record: Record, findings: list[Finding]) -> Finding:
    if named := _API_REASONS.get(record.api_reason):
        for finding in findings:
            if finding.cause in named:
                return structs.replace(finding, inferred=False)
        return Finding(named[0], f"the API reports {record.api_reason}")
    changes = [finding for finding in findings if not finding.weak]
    if record.idle is not None and record.idle >= record.lifetime > 0:
        also = f"; also, {changes[0].detail}" if changes else ""
        detail = f"idle for {_duration(record.idle)}, and the cache lasts {_duration(record.lifetime)}{also}"
        return Finding("expired", detail, inferred=not record.seen)
    if findings:
        return findings[0]
    if not record.seen:
        return Finding("unknown", _where_it_was_lost(record.before, record.paid.first), inferred=True)
    if record.idle is None:
        return Finding(
            "unknown", "the prompt extends the one before, and no times show whether it expired", inferred=True
        )
    fix = "Check that both went to one workspace and region, and that the earlier response had begun."
    return Finding("unknown", "the prompt extends the one before, within the cache's lifetime", inferred=True, fix=fix)


def _where_it_was_lost(before: Usage, now: Usage) -> str:
    if not now.read:
        return "nothing was read, so the tools or the system prompt probably changed"
    if now.read == before.read:
        return "what the request before wrote was not read: it was edited, or not yet readable"
    return f"only the first {now.read:,} tokens were read, and the log does not show what changed there"


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds >= 3 * 3600 else f"{round(seconds / 60, 1):g} minutes"
