"""The settings and changes that are worth trying on some traffic, and how each is put to the user."""

import glob
from collections.abc import Iterator, Sequence

from msgspec import structs

from keepwarm.analysis.advise.items import KEEP_ALIVE, Item, setting
from keepwarm.analysis.advise.patterns import Edit, find_patterns
from keepwarm.analysis.advise.signs import evidence, has_many_tools, misses_from
from keepwarm.analysis.explain.differences import system_edit
from keepwarm.analysis.explain.misses import TOOL_CAUSES
from keepwarm.analysis.explain.report import Report, cost_of
from keepwarm.analysis.rehearsal import Past
from keepwarm.api.system import BOUNDARY
from keepwarm.rewrite.clocks import Times
from keepwarm.rewrite.reasons import Why
from keepwarm.settings import Settings

_DEFAULTS = {"ttl": "auto", "markers": "auto"}
_EDITED = "after an edit of the history"
_OWN_BLOCK = Item(
    kind="application",
    code="own_block",
    title="Put the text that differs between requests in a block of its own, so that the text before it is cached.",
    detail="This is the price of the safe default, reversible = true, under which keepwarm does not split your blocks "
    "and so cannot cache only the front of one. There are three ways to get it back. You can begin a new block where "
    f"the text differs. In a system prompt, you can put a {BOUNDARY} line there. Or you can set reversible = false, "
    "which is the way that was priced.",
    catch="After either of the last two, running conversations need keepwarm to keep their thinking.",
    settings={"reversible": False},
)


def unknown_upstream(report: Report) -> Item | None:
    """keepwarm adds nothing for an upstream that it does not know, so no other setting would help."""
    if not (misses := [miss for miss in report.misses if miss.reason == Why.unknown_platform.name]):
        return None
    title = "Tell keepwarm which platform its upstream leads to, with --platform."
    detail = evidence(misses, "on an upstream that keepwarm does not know")
    return Item(kind="application", code="platform", title=title, saves_usd=cost_of(misses), detail=detail)


def settings_to_try(report: Report, past: Sequence[Past], settings: Settings) -> Iterator[Item]:
    """The mildest first, since each is judged by what it adds to those that were taken before it."""
    pinned = {name: value for name, value in _DEFAULTS.items() if getattr(settings, name) != value}
    if settings.instructions == "off":
        pinned["instructions"] = "safe"
    for name, value in pinned.items() if report.misses else ():
        detail = f'Your settings have {name} = "{getattr(settings, name)}".'
        yield setting(f'Go back to the default, {name} = "{value}".', detail, **{name: value})
    if not settings.keep_alive and (detail := evidence(misses_from(report, "expired"), "after a pause")):
        yield structs.replace(KEEP_ALIVE, detail=detail)
    has_edits = any(map(_edits_its_prompt, past))
    system_misses = _head_misses(report) if has_edits else ""
    declaring = _volatile(system_misses, past, settings) if system_misses else None
    if declaring:
        yield declaring
    if settings.history != "patient" and (detail := evidence(misses_from(report, "history_changed"), _EDITED)):
        catch = "The model sees what your client has trimmed for a few more turns, and keepwarm stores message text."
        yield setting('Set history = "patient".', detail, catch, history="patient")
    if not settings.workarounds and any(map(_lacks_a_way_to_carry, past)) and (detail := _head_misses(report)):
        catch = "Changes reach the model in forms that are not the API's own: an invented result, or a tag in a turn."
        yield setting("Set workarounds = true.", detail, catch, workarounds=True)
        if declaring:
            title = f"{declaring.title.removesuffix('.')}, with workarounds = true."
            yield setting(title, declaring.detail, catch, **declaring.settings, workarounds=True)
    if not settings.defer and has_many_tools(report):
        catch = "The model sees only the names of rarely called tools, and must search for one before it calls it."
        yield setting('Set defer = "auto".', "Requests hold many tools that they do not call.", catch, defer="auto")
    elif not settings.defer and (deferring := _defer_what_changes(report, past)):
        yield deferring
    if settings.instructions != "supersede" and system_misses:
        catch = "The model sees each earlier system prompt as well as the one that replaces it."
        yield setting('Set instructions = "supersede".', system_misses, catch, instructions="supersede")


def own_block(past: Sequence[Past]) -> Item:
    newest_firsts = {each.app: each for each in past if each.parent is None}
    if not all(each.leaves_thinking_behind for each in newest_firsts.values()):
        return _OWN_BLOCK
    title = f"{_OWN_BLOCK.title} This matters only for the first requests on a new store."
    learnt = "Your application sends no thinking back, and once keepwarm has seen that, it splits the text by itself."
    return structs.replace(_OWN_BLOCK, title=title, detail=f"{_OWN_BLOCK.detail} {learnt}")


def boundary_line(report: Report, past: Sequence[Past]) -> Item | None:
    """None if no conversation changes a system prompt that lacks the line."""
    edits = (each for each in past if _edits_its_prompt(each) and BOUNDARY not in each.request.system.text)
    if not ((first := next(edits, None)) and first.parent):
        return None
    edit = system_edit(first.parent.request.system.text, first.request.system.text)
    return Item(
        kind="application",
        code="boundary_line",
        place=edit.name,
        title=f"Put a {BOUNDARY} line before the part of the system prompt that changes.",
        detail=f"{_head_misses(report)} In the first edit, {edit.detail}",
        diff=edit.diff,
        catch="The model gets the new text after that line in a later message, and still sees the earlier text.",
        changes_what_the_model_sees=True,
    )


def _head_misses(report: Report) -> str:
    """A miss that comes with a change of tools is blamed on the tools, though the prompt may have forced it."""
    misses = misses_from(report, "system_changed", "rebased", *TOOL_CAUSES)
    return evidence(misses, "after a change of the tools or the system prompt")


def _edits_its_prompt(past: Past) -> bool:
    return past.parent is not None and past.parent.request.system.text != past.request.system.text


def _lacks_a_way_to_carry(past: Past) -> bool:
    can = past.profile.can
    return not (can.system_messages and can.tool_changes_by_reference and past.profile.model.later_system_overrides)


def _defer_what_changes(report: Report, past: Sequence[Past]) -> Item | None:
    """Where tool changes cannot be carried, a deferred tool can still come and go, since it is not in the prompt."""
    names: set[str] = set()
    for each in past:
        if each.parent and each.profile.can.tool_search and not each.profile.can.tool_changes_by_reference:
            names |= {tool.name for tool in set(each.request.tools.loaded) ^ set(each.parent.request.tools.loaded)}
    if not (names and (detail := evidence(misses_from(report, *TOOL_CAUSES), "after a change of tools"))):
        return None
    catch = "The model sees only the names of these tools, and must search for one before it calls it."
    return setting("Defer the tools that change.", detail, catch, defer=tuple(sorted(map(glob.escape, names))))


def _volatile(misses: str, past: Sequence[Past], settings: Settings) -> Item | None:
    edits = [
        Edit(each.parent.request.system.text, each.request.system.text, Times(each.parent.started, each.started))
        for each in past
        if each.parent and _edits_its_prompt(each)
    ]
    found = find_patterns(edits, settings.volatile)
    if not found.covered:
        return None
    detail = f"{misses} The pattern covers {found.covered:,} of the {found.checked:,} edits that were checked."
    catch = "The model gets that part's new text in a later message, and may still see an earlier text."
    title = "Declare what changes in the system prompt as volatile."
    return setting(title, detail, catch, volatile=(*settings.volatile, *found.patterns))
