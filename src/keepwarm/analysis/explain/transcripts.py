"""Claude Code transcripts: one file's rows, gathered into calls that each know the call before."""

import re
from collections.abc import Iterable

import msgspec
from msgspec import Raw, Struct

from keepwarm.analysis.explain.billing import LoggedUsage, bill_of
from keepwarm.analysis.explain.misses import Finding
from keepwarm.analysis.explain.report import Damage
from keepwarm.analysis.explain.values import BAD_JSON, known_model, repaired, seconds, with_whole_counts
from keepwarm.api.bill import Bill, Course, price_reply
from keepwarm.api.profiles import Profiles

_ABSENT = Raw(b"null")


class _Typed(Struct, gc=False):
    """A block of a message, the reason for a miss, or a row of an unknown shape."""

    type: str | None = None
    name: str | None = None


class _LoggedDiagnostics(Struct, gc=False):
    cache_miss_reason: _Typed | None = None


class _StopDetails(Struct, gc=False):
    category: str | None = None


class _LoggedMessage(Struct, gc=False):
    id: str | None = None
    model: str | None = None
    usage: Raw = _ABSENT
    content: list[_Typed] | str | None = None
    diagnostics: _LoggedDiagnostics | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None


class _Answer(Struct, rename="camel", gc=False):
    request_id: str | None = None
    usage: LoggedUsage | None = None


class _Attachment(Struct, rename="camel", gc=False):
    type: str = ""
    added_names: tuple[str, ...] = ()
    removed_names: tuple[str, ...] = ()
    sent: _LoggedMessage | None = None
    came: _Answer | None = None


class _Row(Struct, rename="camel", gc=False):
    type: str
    uuid: str | None = None
    parent_uuid: str | None = None
    logical_parent_uuid: str | None = None
    session_id: str | None = None
    agent_id: str | None = None
    is_sidechain: bool | None = None
    timestamp: str | None = None
    version: str | None = None
    subtype: str | None = None
    request_id: str | None = None
    request_ref: str | None = None
    message: _LoggedMessage | None = None
    attachment: _Attachment | None = None
    is_meta: bool | None = None
    opencode_agent: str | None = None
    # The output of `claude --output-format stream-json` has these in place of `sessionId` and `agentId`.
    streamed_session: str | None = msgspec.field(name="session_id", default=None)
    streamed_task: str | None = msgspec.field(name="parent_tool_use_id", default=None)


class _AgentProgress(Struct, rename="camel", gc=False):
    agent_id: str | None = None
    message: Raw = _ABSENT


class _Progress(Struct, gc=False):
    """Some versions log a subagent's rows only inside these."""

    data: _AgentProgress
    task: str | None = msgspec.field(name="parentToolUseID", default=None)


class Shape(Struct, rename="camel", gc=False):
    shape_hash: str
    shape: dict[str, Raw]


class Sent(Struct, rename="camel", gc=False):
    """What new versions log of a request."""

    id: str
    shape_hash: str
    params: Raw
    base: str | None = None
    keep: int = 0
    tail: tuple[str, ...] = ()


class TranscriptCall(Struct, gc=False):
    id: str
    thread: tuple[str, str]  # the session, and the subagent if it is one
    model: str
    asked: str | None  # the time of the input row before it
    answered: str | None
    paid: Bill
    before: "TranscriptCall | None" = None
    events: tuple[Finding, ...] = ()  # logged since the call before
    version: str | None = None
    request: str | None = None  # see `Transcript.sent`
    opencode_agent: str | None = None
    api_reason: str | None = None
    searches_tools: bool = False
    found_tools: bool = False  # and the result loaded one
    had_loaded: bool = False  # an earlier call of its history found tools
    second_hand: bool = False  # from a progress row, so the subagent's own file may have it too
    refusal: str = ""  # the words of a 400 that came in answer to the next request
    lifetime: int = 0  # worked out once the file is read

    def start_time(self) -> float | None:
        """The lifetime runs from the request's start: the input's time, unless retries held it up."""
        asked, answered = seconds(self.asked), seconds(self.answered)
        if asked is None or answered is None:
            return asked or answered
        return max(asked, answered - _LONGEST_WAIT_SECONDS - self.paid.total.output / _SLOWEST_TOKENS_PER_SECOND)


# Where a row stands: its thread's subagent, the last call above it, what happened since, and its time if it is input.
_Place = tuple[str, TranscriptCall | None, tuple[Finding, ...], str | None]
_read_row = msgspec.json.Decoder(_Row).decode
_read_shape = msgspec.json.Decoder(Shape).decode
_read_sent = msgspec.json.Decoder(Sent).decode
_read_type = msgspec.json.Decoder(_Typed).decode
_read_progress = msgspec.json.Decoder(_Progress).decode
_TOOL_SEARCH = _Typed("tool_use", "ToolSearch")
_RESULTS = [_Typed("tool_result")]
_EVENTS = {
    "compact_boundary": Finding("compaction", "the history was compacted", inferred=True),
    "microcompact_boundary": Finding("history_changed", "old tool results were cleared", inferred=True),
    "thinking_level_change": Finding("parameter_changed", "the thinking level changed", name="thinking", inferred=True),
}
# Input other than tool results, by the words that it opens with. At each, the client may build its prompt anew.
_INPUTS = {
    b"[Request interrupted": "an interrupt",
    b"<task-notification>": "a task notification",
    b"<command-": "a command",
    b"<local-command-": "a command",
    b"<bash-": "a command",
}
_INPUT = re.compile(rb'"(?:content|text)": ?"(%b)' % b"|".join(map(re.escape, _INPUTS)))
_API_ERROR = re.compile(rb'"(API Error: 400(?:[^"\\]|\\.)*)"')
_LONGEST_WAIT_SECONDS, _SLOWEST_TOKENS_PER_SECOND = 60, 20
NEW_INPUT = "new input"  # the name of such a finding
SIDE = "side"


class Transcript:
    def __init__(self, name: str, session: str, profiles: Profiles) -> None:
        self.calls: dict[str, TranscriptCall] = {}
        self.shapes: dict[str, dict[str, Raw]] = {}
        self.sent: dict[str, Sent] = {}
        self.damage = Damage(name)
        self.began = ""
        self._session, self._profiles = session, profiles
        self._side_model = ""  # A compaction's request and its answer are separate rows.
        self._last_call: TranscriptCall | None = None
        self._last_usage = _ABSENT
        self._places: dict[str | None, _Place] = {}
        self._latest: dict[tuple[str | None, str | bool | None], _Place] = {}

    def read(self, numbered_lines: Iterable[tuple[int, bytes]]) -> None:
        for number, line in numbered_lines:
            try:
                self._take(_read_row(line), line)
            except BAD_JSON:
                if not self._salvage(with_whole_counts(repaired(line))):
                    self.damage.note(number)

    def _salvage(self, line: bytes) -> bool:
        """Rows of other types may use the same keys for other things."""
        try:
            self._take(_read_row(line), line)
        except msgspec.ValidationError:
            try:
                return _read_type(line).type not in (None, "assistant", "api-request", "api-request-shape")
            except BAD_JSON:
                return False
        except BAD_JSON:
            return not line.strip()
        return True

    def _take(self, row: _Row, line: bytes) -> None:
        kind = row.type
        if not self.began and row.timestamp:
            self.began = row.timestamp
        if row.streamed_task or row.streamed_session:
            row.session_id, row.agent_id = row.session_id or row.streamed_session, row.agent_id or row.streamed_task
        if kind == "progress" and b'"message"' in line:
            self._take_progress(row, line)
        if row.uuid is None and kind != "assistant":
            if kind == "api-request":
                sent = _read_sent(line)
                self.sent[sent.id] = msgspec.structs.replace(sent, params=sent.params.copy())
            elif kind == "api-request-shape":
                shape = _read_shape(line)
                self.shapes[shape.shape_hash] = shape.shape
            if row.subtype is None:
                return
        lane = row.session_id, row.agent_id or row.is_sidechain or None
        place = self._places.get(row.parent_uuid or row.logical_parent_uuid)
        if place is None or (row.is_sidechain and not place[0]):
            place = self._start(row, lane)
        agent, call, events, asked = place
        if kind == "assistant":
            if (message := row.message) and message.usage != _ABSENT and message.model != "<synthetic>":
                place = agent, self._call(row, message, place), (), None
            elif call and (error := _API_ERROR.search(line)):
                call.refusal = error[1].decode(errors="replace").replace("\\", "")
        elif kind == "user":
            if call and row.message and row.message.content != _RESULTS:
                events += _new_input(row, row.message, line)
            place = agent, call, events, row.timestamp
            if call and call.searches_tools and b'"tool_reference"' in line:
                call.found_tools = True
        elif row.subtype or row.attachment:
            place = agent, call, events + self._events(row), asked
        self._latest[lane] = place
        if row.uuid:
            self._places[row.uuid] = place

    def _take_progress(self, outer: _Row, line: bytes) -> None:
        try:
            progress = _read_progress(line)
            row = _read_row(progress.data.message)
        except msgspec.ValidationError:
            return  # It is the progress of a hook or a command.
        row.session_id, row.version, row.is_sidechain = outer.session_id, outer.version, True
        row.agent_id, row.timestamp = (
            progress.data.agent_id or progress.task or "agent",
            row.timestamp or outer.timestamp,
        )
        row.uuid, row.parent_uuid = row.uuid or f"in {outer.uuid}", None
        known = len(self.calls)
        self._take(row, bytes(progress.data.message))
        if self._last_call and len(self.calls) > known:
            self._last_call.second_hand = True

    def _start(self, row: _Row, lane: tuple[str | None, str | bool | None]) -> _Place:
        """A row whose parent is missing follows the last one of its session, unless it opens an inline subagent."""
        agent = row.agent_id or (f"sidechain-{(row.uuid or '')[:8]}" if row.is_sidechain else "")
        is_inline_subagent = row.is_sidechain and not row.agent_id
        opens = is_inline_subagent and row.type == "user" and not row.parent_uuid
        return (None if opens else self._latest.get(lane)) or (agent, None, (), None)

    def _call(self, row: _Row, message: _LoggedMessage, place: _Place) -> TranscriptCall:
        """A call has a row for each block of its reply, and only the last may have the final count of output."""
        key = message.id or row.request_id or row.uuid or f"{self.damage.path} {len(self.calls)}"
        call = self.calls.get(key)
        if call is None:
            agent, before, events, asked = place
            model = known_model(message.model or "", self._profiles)
            call = self.calls[key] = TranscriptCall(
                key,
                (row.session_id or self._session, agent),
                model,
                asked,
                row.timestamp,
                self._bill(model, message),
                before,
                events,
                row.version,
                row.request_ref,
                row.opencode_agent,
            )
            call.had_loaded = before is not None and (before.had_loaded or before.found_tools)
        elif call is not self._last_call or message.usage != self._last_usage:
            paid = self._bill(call.model, message)
            call.paid = paid if paid.total.output >= call.paid.total.output else call.paid
        self._last_call, self._last_usage = call, message.usage
        if message.diagnostics and message.diagnostics.cache_miss_reason:
            call.api_reason = message.diagnostics.cache_miss_reason.type
        if isinstance(message.content, list) and _TOOL_SEARCH in message.content:
            call.searches_tools = True
        return call

    def _bill(self, model: str, message: _LoggedMessage) -> Bill:
        course = None
        if message.stop_reason == "refusal":
            course = Course(refused=True, category=message.stop_details.category if message.stop_details else None)
        return bill_of(message.usage, model, self._profiles, course)

    def _events(self, row: _Row) -> tuple[Finding, ...]:
        attachment = row.attachment
        if attachment is None:
            return (_EVENTS[row.subtype],) if row.subtype in _EVENTS else ()
        names = attachment.added_names or attachment.removed_names
        if attachment.type == "model_call" and attachment.sent:
            self._side_model = attachment.sent.model or ""
        elif attachment.type == "model_call" and (answer := attachment.came) and answer.usage:
            key, thread = answer.request_id or row.uuid or "", (row.session_id or self._session, SIDE)
            paid = price_reply(answer.usage, self._side_model, self._profiles)
            self.calls[key] = TranscriptCall(key, thread, self._side_model, None, row.timestamp, paid)
        elif attachment.type == "deferred_tools_delta" and names:
            added = bool(attachment.added_names)
            detail = f"tools were {'added' if added else 'removed'}: {', '.join(names[:3])}{', ...' * (len(names) > 3)}"
            return (Finding("tool_added" if added else "tool_removed", detail, inferred=True, weak=True),)
        elif attachment.type == "date_change":
            return (Finding("system_changed", "the date changed", inferred=True, weak=True),)
        return ()


def _new_input(row: _Row, message: _LoggedMessage, line: bytes) -> tuple[Finding, ...]:
    if special := _INPUT.search(line):
        what = _INPUTS[special[1]]
    elif isinstance(message.content, list) and all(block.type == "tool_result" for block in message.content):
        return ()
    else:
        what = "text that the client added" if row.is_meta else "a new prompt"
    return (Finding("history_changed", what, name=NEW_INPUT, inferred=True, weak=True),)
