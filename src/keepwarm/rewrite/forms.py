"""The next state: a new head, or the parent's with the difference said at the tail."""

from contextlib import suppress
from typing import Any

from msgspec import Struct, field, structs

from keepwarm.api.messages import read_message
from keepwarm.api.profiles import EFFORT_BETA, INLINE_TOOLS_BETA, TOOL_CHANGES_BETA, TURN_SCOPED_BETA, UNKNOWN_PLATFORM
from keepwarm.api.request import Request
from keepwarm.api.strict import within_strict_limits
from keepwarm.api.system import Split, split_at_boundary
from keepwarm.api.tools import PLACEHOLDER
from keepwarm.api.writing import turn_scoped_message
from keepwarm.rewrite import turn_scoped
from keepwarm.rewrite.carry_effort import carry_effort, directs_effort_itself
from keepwarm.rewrite.carry_text import TextChange, carry_text, text_in_force
from keepwarm.rewrite.carry_tools import Declaration, ToolChanges, absent_servers, carry_tools, declare
from keepwarm.rewrite.clocks import Times
from keepwarm.rewrite.compaction import may_be_summarised
from keepwarm.rewrite.inheritance import check_inheritance, may_be_handed_on
from keepwarm.rewrite.inputs import Action, Inputs, Rebase
from keepwarm.rewrite.offering import Offering, own_last_changes
from keepwarm.rewrite.placement import Tail, before_a_paused_turn, surviving
from keepwarm.rewrite.reasons import Reason, Why
from keepwarm.rewrite.state import ALL_TEXT, NO_TEXT, Insertion, Parent, Route, State
from keepwarm.rewrite.text_diff import patch_between
from keepwarm.rewrite.voice import News
from keepwarm.rewrite.wire import beta_family


class Form(Struct, frozen=True):
    """One faithful way to send a request."""

    state: State
    action: Action = "unchanged"
    reason: Reason | None = None  # None if the changes say it all
    quote: str = ""
    repeats: bool = False  # The API compares it with the request before, so nothing may differ.
    carried: frozenset[Route] = frozenset()
    tools: ToolChanges = field(default_factory=ToolChanges)
    text_waits: bool = False
    supersedes: bool = False  # It states a reworded prompt again, as at a switch of mode.
    absent_servers: list[str] = []
    keeps_thinking: bool = False  # It replays thinking that a rebase would void.
    text_is_in_force: bool = True  # Lasting text on the wire says all of the client's system prompt.
    parts: int = 0  # see `Trace`
    part_changes: int = 0


def adopt(inputs: Inputs, action: Action, reason: Reason) -> Form:
    """The request as sent, for one that must not be prepared for changes."""
    request = inputs.request
    effort = request.effort
    state = State(
        request.tools.loaded, system=request.system, effort=effort, avoided=inputs.missing, **_lasting(inputs)
    )
    wire = declare(request, state, ())
    return Form(structs.replace(state, tools=wire.fixed, deferred=wire.passing), action, reason)


def begin(inputs: Inputs, wanted: Offering, action: Action, reason: Reason | None, quote: str = "") -> Form:
    """The client's own tools and system as a new head, made ready for changes."""
    request = inputs.request
    avoided = inputs.parent.turn.state.avoided if inputs.parent else inputs.missing
    effort = request.effort
    betas: list[str] = []
    # Nothing that prepares a request is signed, so every worker does it alike, whatever it knows of the conversation.
    prepared = bool(request.tools.loaded) and not request.forced_tool and inputs.may_use("tools", avoided)
    if turn_scoped.may_be_needed(inputs, avoided):
        betas.append(TURN_SCOPED_BETA)
    if prepared:
        betas += inputs.late_betas
    if effort and inputs.may_use("effort", avoided) and not directs_effort_itself(request):
        betas.append(EFFORT_BETA)
    lasting = _lasting(inputs)
    split, split_sections = _blocks(inputs, lasting["stripped"])
    may_reorder = not inputs.profile.model.signs_tool_order
    head = inputs.recent_head if inputs.recent_head and may_reorder else request.tools.loaded
    state = State(
        head,
        (),
        request.system,
        split,
        (),
        effort,
        prepared,
        tuple(betas),
        avoided=avoided,
        split_sections=split_sections,
        **lasting,
    )
    wire = declare(request, state, ())
    form = Form(_declared(inputs, state, wire, keep_deferred=prepared), action, reason, quote)
    return _with_its_history_undone(inputs, form, state, wire, wanted) if request.events else form


def _with_its_history_undone(inputs: Inputs, form: Form, head: State, wire: Declaration, wanted: Offering) -> Form:
    """The history may hold what the client no longer wants: a loaded tool, or our changes in a compaction block."""
    request = inputs.request
    tail = inputs.voice.tail(request, inputs.parent, inputs.profile)
    # A removal cannot wait for a paused turn to end, and a new head has no cache to keep by coming last.
    for place in (tail, before_a_paused_turn(request, tail)):
        with suppress(Rebase):
            tools = carry_tools(inputs, head, wire, wanted, can_speak=place.tools is not None)
            break
    else:
        return form
    state, carried = _say(inputs, form.state, place, tools, None, None, "")
    if any(event.compacted and event.name in head.touched for _, event in request.events):
        state = structs.replace(state, prepared=True)
    return structs.replace(form, state=state, tools=tools, carried=carried)


def _blocks(inputs: Inputs, stripped: frozenset[int]) -> tuple[Split | None, frozenset[int]]:
    """How a new head's text is divided. Replayed thinking is signed over the blocks, so those stay as they were."""
    request, parent = inputs.request, inputs.parent
    if inputs.profile.platform_name == UNKNOWN_PLATFORM or inputs.profile.platform.takes_only_markers:
        return None, NO_TEXT
    if inputs.is_stateless:
        return None, NO_TEXT
    at_the_boundary = split_at_boundary(request.system)
    if inputs.state_was_lost:
        # Even under `reversible`, the lost store may have taken the application for one that leaves thinking behind.
        may_have_been_split = not (at_the_boundary or inputs.preface.sent_forms or inputs.strip_thinking)
        return at_the_boundary, ALL_TEXT if may_have_been_split else NO_TEXT
    if not inputs.replays_bound_thinking(stripped):
        return at_the_boundary, NO_TEXT
    if parent is None or parent.bypassed:
        return None, NO_TEXT
    old = parent.turn.state
    return (old.split, old.split_sections) if old.system.form == request.system.form else (at_the_boundary, NO_TEXT)


def _lasting(inputs: Inputs) -> dict[str, Any]:
    """What outlives a rebase, because the client's history still shows it."""
    old, request = inputs.parent.turn.state if inputs.parent else State(), inputs.request
    named = {event.name for _, event in request.events}
    gone = {t.name: "" for t in (*old.tools, *old.deferred) if t.name in named and t.name not in request.tools.by_name}
    touched = {name: own for name, own in old.touched.items() if name in named}
    return {"touched": own_last_changes(request, gone | touched), "stripped": _stripped(inputs, old)}


def _stripped(inputs: Inputs, state: State) -> frozenset[int]:
    if not inputs.strip_thinking:
        return state.stripped
    return state.stripped | {clue for message in inputs.request.messages for clue in message.thinking}


def extend(inputs: Inputs, parent: Parent, wanted: Offering) -> Form:
    """Raises Rebase where the request cannot be sent as an extension of the parent's."""
    request, state = inputs.request, parent.turn.state
    insertions = surviving(request, parent)
    wire = declare(request, state, insertions)
    if wire.dangling:
        insertions = ()
        wire = declare(request, state, insertions)
    if insertions is not state.insertions or inputs.strip_thinking:
        state = structs.replace(state, insertions=insertions, stripped=_stripped(inputs, state))
    declared = _declared(inputs, state, wire, keep_deferred=state.prepared and _has_deferred(state))
    check_inheritance(inputs, declared, is_proven=parent.trusted)

    tail = inputs.voice.tail(request, parent, inputs.profile)
    in_force = text_in_force(state, insertions, request.compacted_at)
    text = carry_text(inputs, state, in_force, Times(*parent.times(inputs.now)))
    if text and text.withdraws and not parent.trusted:
        raise Rebase(Why.unproven())
    if may_be_handed_on(inputs):
        raise Rebase(Why.handed_on())
    tools = carry_tools(inputs, state, wire, wanted, can_speak=tail.tools is not None)
    text_waits = text is not None and tail.text is None
    if text and text_waits:
        if text.kind != "clock":
            raise Rebase(Why.no_place_for_text())
        text = None
    needs_carried_text = text is not None or in_force != state.system.text
    if needs_carried_text and may_be_summarised(inputs, sum(map(len, text.statements)) if text else 0):
        raise Rebase(Why.may_be_summarised())

    # The top-level effort is not signed and a directive is, so a change of effort alone does not allow one.
    may_direct = inputs.may_sign or parent.turn.trace.altered or bool(tools.blocks or text)
    can_direct = may_direct and tail.effort is not None
    effort, directive, effort_waits = carry_effort(inputs, state, insertions, can_speak=can_direct)
    if effort != state.effort:
        declared = structs.replace(declared, effort=effort)

    keeps_thinking = inputs.replays_bound_thinking(state.stripped)
    if tools.blocks and not (keeps_thinking or state.prepared or _prepared_by_client(inputs, state)):
        raise Rebase(Why.not_prepared())
    parts, part_changes = turn_scoped.history(parent.turn.trace, text)
    passing = text if text and turn_scoped.suits(inputs, state, text, part_changes) else None
    state, carried = _say(inputs, declared, tail, tools, None if passing else text, directive, in_force)
    if passing and tail.text is not None:
        state, carried = _say_for_this_turn(request, state, tail.text, passing), carried | {"turn-scoped"}
    if tools.blocks and not within_strict_limits(state.definitions, inputs.profile.model):
        raise Rebase(Why.too_many_strict_tools())
    return Form(
        state,
        action="carried" if carried else "unchanged",
        reason=Why.effort_waits() if effort_waits else None,
        carried=carried,
        tools=tools,
        text_waits=text_waits,
        supersedes=text is not None and text.kind == "edited",
        absent_servers=absent_servers(request, state.definitions) if state.insertions else [],
        keeps_thinking=keeps_thinking,
        text_is_in_force=not (text_waits or passing),
        parts=parts if passing else 0,
        part_changes=part_changes,
    )


def repeat(inputs: Inputs, parent: Parent) -> Form | None:
    """The API compares a resumption, or a retry with a fallback credit, with the request that it received before."""
    request, before = inputs.request, parent.turn
    if not (request.repeat_token and parent.trusted and before.trace.has_the_head_of(request)):
        return None
    state = structs.replace(
        before.state, insertions=surviving(request, parent), stripped=_stripped(inputs, before.state)
    )
    check_inheritance(inputs, state, is_proven=parent.trusted)
    absent = absent_servers(request, state.definitions)
    in_force = not before.trace.parts
    return Form(state, reason=Why.repeats(), repeats=True, absent_servers=absent, text_is_in_force=in_force)


def _has_deferred(state: State) -> bool:
    return bool(state.deferred or (state.tools and state.tools[-1].deferred))


def _prepared_by_client(inputs: Inputs, state: State) -> bool:
    beta = INLINE_TOOLS_BETA if inputs.profile.can.inline_tool_definitions else TOOL_CHANGES_BETA
    return beta in inputs.request.betas and _has_deferred(state)


def _declared(inputs: Inputs, state: State, wire: Declaration, *, keep_deferred: bool) -> State:
    """The state with this request's `tools`. With `keep_deferred`, the placeholder stands in when none is deferred."""
    request, tools = inputs.request, wire.fixed
    has_deferred = wire.passing or (tools and tools[-1].deferred) or PLACEHOLDER.name in request.tools.by_name
    if keep_deferred and tools and not has_deferred:
        tools += (PLACEHOLDER,)
    families = {beta_family(tool.kind) for tool in request.tools.built_in}
    kept = tuple(dict.fromkeys([*state.tool_betas, *(b for b in request.betas if beta_family(b) in families)]))
    touched = own_last_changes(request, state.touched)
    if tools is state.tools and (wire.passing, kept, touched) == (state.deferred, state.tool_betas, state.touched):
        return state
    return structs.replace(state, tools=tools, deferred=wire.passing, tool_betas=kept, touched=touched)


def _say(
    inputs: Inputs,
    state: State,
    tail: Tail,
    tools: ToolChanges,
    text: TextChange | None,
    effort: str | None,
    in_force: str,
) -> tuple[State, frozenset[Route]]:
    """The state with the insertions that say these changes, and the routes that they take."""
    if not (tools.blocks or text or effort):
        return state, frozenset()
    request, said, carried = inputs.request, list[Insertion](), set[Route]()
    news = News(text.statements if text else (), effort, tools.blocks, tools.names)
    for at, source, has_the_statements in inputs.voice.say(request, tail, news):
        insertion = _insertion(request, at, source)
        if text and has_the_statements:
            patch = patch_between(in_force, request.system.text)
            insertion = structs.replace(insertion, patch=patch, replaces=text.overrides, withdraws=text.withdraws)
            carried.add("text")
        said.append(insertion)
    if effort:
        state = structs.replace(state, betas=tuple(dict.fromkeys([*state.betas, EFFORT_BETA])))
        carried.add("effort")
    if tools.blocks:
        appended = {tool.name for tool in tools.appended}
        state = structs.replace(
            state,
            tools=state.tools + tuple(tools.appended) if appended else state.tools,
            deferred=tuple(tool for tool in state.deferred if tool.name not in appended),
            prepared=True,
            touched=own_last_changes(request, dict.fromkeys(tools.names, "") | state.touched),
        )
        carried.add("tools")
    return structs.replace(state, insertions=state.insertions + tuple(said)), frozenset(carried)


def _say_for_this_turn(request: Request, state: State, at: int, text: TextChange) -> State:
    said = structs.replace(_insertion(request, at, turn_scoped_message(text.statements)), replaces=True, withdraws=True)
    return structs.replace(state, insertions=(*state.insertions, said))


def _insertion(request: Request, at: int, source: bytes) -> Insertion:
    return Insertion(at, request.prefix(at), request.messages[at - 1].digest, source, read_message(source))
