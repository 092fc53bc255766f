"""Comparing two requests as the cache model sees them."""

import re
from collections.abc import Iterator
from itertools import zip_longest

from msgspec import structs

from keepwarm.analysis.explain import hazards
from keepwarm.analysis.explain.differences import excerpts, first_difference, system_edit, tool_differences, tool_edit
from keepwarm.analysis.explain.misses import THINKING_DROPPED, Finding, summarised
from keepwarm.analysis.explain.report import Notice
from keepwarm.api.cache import in_reach
from keepwarm.api.codec import decode
from keepwarm.api.context_edits import render_as_edited
from keepwarm.api.limits import LOOKBACK
from keepwarm.api.profiles import Profile
from keepwarm.api.prompt import THINKING_KINDS, Block, Json, Reading, blocks_of, lay_out, settings_of
from keepwarm.api.request import Request

_SUMMARY = re.compile(
    rb"summary of (?:the|our|this) (?:\w+ )?(?:conversation|session|work)|(?:conversation|session) summary"
    rb"|continued from a previous conversation|<summary>|\"\W{0,3}summary(?: so far)?\W{0,3}:",
    re.IGNORECASE,
)
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError)  # from a body that the API refuses


class View:
    """One request, laid out. Raises one of MALFORMED."""

    def __init__(self, request: Request, profile: Profile) -> None:
        self.request, self.profile = request, profile
        self.body: Json = decode(request.body)
        self.reading = Reading(self.body, profile)
        if request.asks_for_clearing:  # `reading` stays as the client sent it, which is what is compared.
            self.prompt = render_as_edited(self.body, request.betas, profile)
        else:
            self.prompt = lay_out(self.reading, request.betas)
        self.settings = {k: v for part in settings_of(self.reading, request.betas).values() for k, v in part.items()}
        self.marked = [index for index, position in enumerate(self.prompt.positions) if position.ttl]
        controls = [control for _, control in self.reading.markers] + [self.body.get("cache_control") or {}]
        self.scopes = sorted({str(control["scope"]) for control in controls if control.get("scope")})
        self.history = [block for block in self.reading.blocks if block.shown and block.segment == "messages"]

    @property
    def ttl(self) -> str | None:
        """Of its last marker."""
        return self.prompt.positions[self.marked[-1]].ttl if self.marked else None

    def warnings(self, conversation: str) -> Iterator[Notice]:
        """The static prompt ends at its last marker, if it has one."""
        request = self.request
        end = request.system_markers[-1][0] + 1 if request.system_markers else None
        blocks = blocks_of(self.body.get("system"))[bool(request.billing) :][:end]
        shared = bool(request.system_markers or request.tools.markers)
        text = "\n".join(block["text"] for block in blocks)
        return hazards.head_warnings(conversation, request.tools.entries, text, shared=shared)


def opens_with_summary(request: Request) -> bool:
    return _SUMMARY.search(request.history[0]) is not None


def compare(old: View, new: View) -> list[Finding]:
    return [*head_differences(old, new), *_history(old, new), *_markers(old, new)]


def head_differences(old: View, new: View) -> Iterator[Finding]:
    if old.profile.model_id != new.profile.model_id:
        yield Finding("model_changed", f"model changed: {old.request.model} -> {new.request.model}")
    before, after = old.request.tools, new.request.tools
    if before.form != after.form:
        yield from tool_differences(before.loaded, after.loaded)
    had, has = (view.reading.has_deferred or view.reading.has_tool_changes for view in (old, new))
    if has and not had and after.deferred:
        name = after.deferred[0].name
        yield Finding("first_deferred_tool", f"{name} is the first deferred tool", name=name)
    elif has and not had:
        detail = "the first tool change came with no deferred tool declared"
        yield Finding("first_deferred_tool", detail, inferred=True, weak=True)
    elif had and not has and before.deferred:
        yield Finding("tool_removed", f"{before.deferred[0].name} was the last deferred tool")
    if old.request.system.form != new.request.system.form:
        yield system_edit(old.request.system.text, new.request.system.text)
    for name, was in old.settings.items():
        now = new.settings[name]
        if was != now and name == "betas":
            signed = [f"- {beta}" for beta in was if beta not in now] + [f"+ {beta}" for beta in now if beta not in was]
            yield Finding("betas_changed", f"anthropic-beta changed: {', '.join(signed)}", "\n".join(signed), name)
        elif was != now:
            stated = (old.body.get(name), new.body.get(name)) if isinstance(was, tuple) else (was, now)
            yield Finding("parameter_changed", f"{name} changed", excerpts(*stated), name)


def _history(old: View, new: View) -> Iterator[Finding]:
    for was, now in zip_longest(old.history, new.history[: len(old.history)]):
        if now is None or was.digest != now.digest or was.spelling != now.spelling:
            cached = old.prompt.positions[: old.marked[-1] + 1] if old.marked else ()
            in_last_message = was.message >= old.request.end - 1
            # A client may rebuild a last message that it does not cache.
            if not in_last_message or any(position.path == was.path for position in cached):
                yield _history_edit(old, new, was, now)
            return


def _history_edit(old: View, new: View, was: Block, now: Block | None) -> Finding:
    first = new.history[0] if new.history else None
    if first and first.kind == "compaction" and first.digest != old.history[0].digest:
        return Finding("compaction", f"a compaction block replaced the history before {first.path}")
    opening = new.request.messages[0].digest
    rewritten = all(message.digest != opening for message in old.request.messages)
    halved = 2 * len(new.request.messages) <= len(old.request.messages)
    if rewritten and (halved or opens_with_summary(new.request)):
        return summarised(len(old.request.messages), len(new.request.messages))
    if now is None:
        return Finding("history_changed", f"the history ends before {was.path}")
    if was.kind in THINKING_KINDS and now.kind not in THINKING_KINDS:
        if any(block.digest == was.digest for block in new.reading.blocks):
            return structs.replace(THINKING_DROPPED, detail=f"the API dropped the thinking at {was.path}")
        return Finding("history_changed", f"the thinking at {was.path} was left out")
    if found := first_difference(was.source, now.source, was.path):
        return Finding("history_changed", f"the history changed at {found[0]}", found[1])
    # The block itself is the same, so a definition that it loads may have changed.
    for tool in old.request.tools.deferred:
        if (current := new.request.tools.by_name.get(tool.name)) and current.definition != tool.definition:
            return tool_edit(tool, current)
    detail = f"{was.path} changed its role or the order of its keys"
    return Finding("history_changed", detail, excerpts(was.source, now.source))


def _markers(old: View, new: View) -> Iterator[Finding]:
    if not old.marked:
        return
    if not new.marked:
        yield Finding("no_marker", "the request has no marker, so it reads nothing")
        return
    if (old.ttl, new.ttl) == ("5m", "1h"):
        yield Finding("marker_changed", "the lifetime went from 5m to 1h, which cannot build on a 5m entry")
    if old.scopes != new.scopes:
        yield Finding("marker_changed", "the markers' scope changed", excerpts(old.scopes, new.scopes))
    entry, positions = old.marked[-1], new.prompt.positions
    kept = entry < len(positions) and positions[entry].key == old.prompt.positions[entry].key
    if kept and not any(entry in in_reach(new.prompt, marker) for marker in new.marked):
        place = positions[entry].path
        if later := [marker for marker in new.marked if marker > entry]:
            distance = positions[later[0]].step - positions[entry].step
            yield Finding("lookback", f"the next marker is {distance} blocks past {place}, and reaches {LOOKBACK - 1}")
        else:
            yield Finding("no_marker", f"no marker is at or after {place}, where the cached prompt ends")
