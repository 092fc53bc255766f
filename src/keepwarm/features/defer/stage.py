"""The stage that defers a client's tools, and gives its history back the searches that it never saw."""

from msgspec import structs

from keepwarm.api.errors import THREADS_ARE_OFF, Complaint
from keepwarm.api.limits import DAY_SECONDS
from keepwarm.api.tools import PLACEHOLDER
from keepwarm.features.defer import deferral, hidden_searches
from keepwarm.features.defer.favourites import favourites
from keepwarm.features.defer.search_blocks import SearchHider
from keepwarm.features.defer.writing import deferred_definition, search_tool, tool_list, write_deferred
from keepwarm.features.preface import DEFERRAL_NOTE, Concealer, is_bound_without, with_preface
from keepwarm.rewrite.deferral_state import Deferral, Hidden
from keepwarm.rewrite.recovery import Remedy
from keepwarm.rewrite.state import Change
from keepwarm.stage.call import Refusal
from keepwarm.stage.read import with_body
from keepwarm.stage.services import Services
from keepwarm.stage.values import Intent
from keepwarm.store import searches

_CAME_LATE = "late_catalogue"


def defer(services: Services, intent: Intent) -> Intent:
    inputs = intent.inputs
    was_deferred = bool(inputs.parent and inputs.parent.turn.state.deferral)
    if not (services.settings.defer or was_deferred):
        return intent
    if intent.arm != "keepwarm" or not deferral.is_possible(inputs):
        return intent
    intent = _noting_a_late_catalogue(services, intent)
    if is_bound_without(inputs, parent_had_it=was_deferred):
        return intent
    earlier = deferral.inherited(inputs)
    state = earlier or _begin(services, intent)
    if state is None or deferral.holds_tools_back(inputs.request):
        return intent
    if inputs.request.thread:
        return _without_a_thread(intent)
    names = _matching(services, intent, state.catalogue.patterns)
    state = deferral.advance(inputs, state, names, _hidden_by_the_parent(services, intent) if earlier else ())
    deferred = names.difference(state.loaded)
    if inputs.purpose == "count" and not inputs.profile.platform.counts_deferred_tools:
        return _as_countable(services, intent, state, deferred)
    return _rewritten(services, intent, state, deferred, _notes(earlier, state, len(deferred)))


def without_deferral(intent: Intent, complaint: Complaint) -> Remedy | None:
    """What the upstream takes from the client it must take through keepwarm, so a refusal is retried with all tools."""
    inputs = intent.inputs
    if not inputs.preface.deferral or complaint.about_a_parameter or complaint.stale_thinking:
        return None
    note = Change("route_rejected", "rebased", "defer", "the upstream rejected the request with deferred tools")
    is_unsupported = "defer" in complaint.features and complaint.says_unsupported
    again = structs.replace(inputs, rejected=inputs.rejected | {"defer"})
    return Remedy(again, note, frozenset({"defer"}), "named" if is_unsupported else "none")


def _begin(services: Services, intent: Intent) -> Deferral | None:
    """The model can be given a search only with a new head. So an application whose tools come late gets one early."""
    inputs, setting = intent.inputs, services.settings.defer
    defers_itself = inputs.request.tools.deferred or any(event.kind == "load" for _, event in inputs.request.events)
    if not setting or defers_itself:
        return None
    patterns, least = _rule(services)
    names = _matching(services, intent, patterns)
    is_worth_it = deferral.is_worth_beginning(inputs, names, least)
    loaded = names & _favourites(services, intent) if is_worth_it and setting == "auto" else frozenset()
    if not is_worth_it or (loaded and not deferral.is_worth_beginning(inputs, names - loaded, least)):
        if inputs.depth > 1 or not searches.has_noted(services.ledger.database, inputs.app, _CAME_LATE, inputs.now):
            return None
        loaded = names
    key = "catalogue", patterns, names, loaded, inputs.profile.platform_name
    if (state := services.deferring.get(key)) is None:
        state = deferral.begin(patterns, search_tool(inputs.profile.platform), names, loaded)
        services.deferring.put(key, state, state.size)
    return state


def _rule(services: Services) -> tuple[tuple[str, ...], int]:
    """The patterns, and how many tokens of tools must match them."""
    setting = services.settings.defer
    return (deferral.EVERY_TOOL, deferral.WORTH_DEFERRING_TOKENS) if setting == "auto" else (setting, 0)


def _noting_a_late_catalogue(services: Services, intent: Intent) -> Intent:
    parent, (patterns, least) = intent.inputs.parent, _rule(services)
    if not (parent and patterns and deferral.gains_a_catalogue(intent.inputs, parent, patterns, least)):
        return intent
    note = Change(_CAME_LATE, "applied", detail="tools that could be deferred arrived after the conversation began")
    return intent if note in intent.notes else structs.replace(intent, notes=(*intent.notes, note))


def _favourites(services: Services, intent: Intent) -> frozenset[str]:
    database, memo, app, now = services.ledger.database, services.deferring, intent.inputs.app, intent.inputs.now
    today = "cutoff", app, now // DAY_SECONDS
    if (cutoff := memo.get(today)) is None:
        cutoff, is_final = searches.cutoff(database, app, now)
        if is_final:
            memo.put(today, cutoff, 200)
    if (chosen := memo.get((today, cutoff))) is None:
        chosen = memo.put((today, cutoff), favourites(searches.calls_before(database, app, cutoff, now)), 4000)
    return chosen  # type: ignore[no-any-return]


def _matching(services: Services, intent: Intent, patterns: tuple[str, ...]) -> frozenset[str]:
    tools = intent.inputs.request.tools
    key = "names", intent.owner.credential, tools.form, patterns
    if (names := services.deferring.get(key)) is None:
        names = services.deferring.put(key, deferral.matching(tools, patterns), 200 + 100 * len(tools.loaded))
    return names  # type: ignore[no-any-return]


def _without_a_thread(intent: Intent) -> Intent:
    """The server holds a thread's history. The SDK's tool runner is known to send its own when it is told to."""
    if "ToolRunner" in intent.call.headers.get("x-stainless-helper", ""):
        raise Refusal(400, "threads are off because tools are deferred. Send the full history.", THREADS_ARE_OFF)
    return intent


def _hidden_by_the_parent(services: Services, intent: Intent) -> tuple[Hidden, ...]:
    match, request = intent.match, intent.inputs.request
    hidden = searches.hidden_by(services.ledger.database, match.candidate.id) if match else ()
    if not (hidden and match) or match.trusted:
        return hidden
    # Only its text says whose reply this is. If another conversation was told the same, the search may be that one's.
    key = intent.owner.weak(request.prefix(hidden_searches.turn_around(request, match.echo).start))
    alike = services.ledger.with_clue(key, match.candidate.reply or 0)
    rivals = [other for other in alike if other.id != match.candidate.id and other.state == match.candidate.state]
    return () if rivals else hidden


def _rewritten(
    services: Services, intent: Intent, state: Deferral, deferred: frozenset[str], notes: list[Change]
) -> Intent:
    request = intent.inputs.request
    added = deferral.additions(request, state)
    body = write_deferred(request, _tools(services, intent, state, deferred), state.catalogue.listing, added)
    intent = with_preface(services, intent, body, state.catalogue.listing, added, deferral=state)
    return structs.replace(
        intent,
        inputs=structs.replace(intent.inputs, recent_head=()),
        notes=(*intent.notes, *notes),
        rewriters=(Concealer(SearchHider, hidden_searches.place_of_the_reply(request)), *intent.rewriters),
    )


def _tools(services: Services, intent: Intent, state: Deferral, deferred: frozenset[str]) -> bytes:
    tools = intent.inputs.request.tools
    # The API's hidden text for deferred tools would go with the last of them.
    needs_placeholder = not deferred or PLACEHOLDER.name in hidden_searches.found_by(state.searches)
    ours = [state.catalogue.search_tool]
    ours += [PLACEHOLDER.definition] if needs_placeholder and PLACEHOLDER.name not in tools.by_name else []
    key = "tools", intent.owner.credential, tools.form, tools.deferred, state.catalogue.patterns, state.loaded, *ours
    if (written := services.deferring.get(key)) is None:
        theirs = [deferred_definition(tool) if tool.name in deferred else tool.definition for tool in tools.entries]
        written = tool_list([*theirs, *ours])
        services.deferring.put(key, written, len(written))
    return written


def _as_countable(services: Services, intent: Intent, state: Deferral, deferred: frozenset[str]) -> Intent:
    """Where the count refuses deferred tools, the nearest request has just those that the model can see."""
    request, unseen = intent.inputs.request, deferred - hidden_searches.found_by(state.searches)
    tools = tool_list(tool.definition for tool in request.tools.entries if tool.name not in unseen)
    counted = with_body(services, intent, write_deferred(request, tools, state.catalogue.listing, {}))
    return structs.replace(counted, inputs=structs.replace(counted.inputs, parent=None, recent_head=()))


def _notes(earlier: Deferral | None, state: Deferral, deferred: int) -> list[Change]:
    said = [f"{deferred} tools are deferred"] if earlier is None else []
    if earlier and earlier is not state:
        said += [f"{name} is needed, so it is loaded" for name in state.loaded if name not in earlier.loaded][:8]
        if state.notices and state.notices[-1] not in earlier.notices:
            news = state.notices[-1]
            said.append(f"{len(news.arrived)} deferred tools arrived and {len(news.left)} left")
    return [Change(DEFERRAL_NOTE, "applied", detail=detail) for detail in said]
