"""Carrying system prompt changes. Appended text erases nothing, so by default only harmless ones are carried."""

import re
from dataclasses import dataclass

from keepwarm.core.reconciler.job import Job, Options, Rebase
from keepwarm.core.reconciler.restating import restate
from keepwarm.core.reconciler.text_diff import Hunk, apply, as_patch, diff
from keepwarm.core.state import Insertion, Patch, State
from keepwarm.core.system import BOUNDARY, BOUNDARY_LINE
from keepwarm.core.text import shorten

_COMMITS = r"(?:\n[0-9a-f]{7,40} .*)*"
# Claude Code's git status section, by its labels or else by its layout: branches, status, recent commits.
GIT_STATUS = re.compile(
    r"^gitStatus:.*(?:\n+(?:Current branch|Main branch|Git user)\b.*)*"
    rf"(?:\n+Status:.*(?:\n(?!Recent commits:).+)*)?(?:\n+Recent commits:{_COMMITS})?"
    rf"|^\w+: .*\n\w+ \w+: \S+\n\n\w+ \w+ \(.*\): \S+\n\n\w+:\n(?:.+\n)*\n\w+ \w+:(?=\n[0-9a-f]{{7}}){_COMMITS}",
    re.MULTILINE,
)


@dataclass(frozen=True, slots=True)
class TextChange:
    message: str
    patch: Patch
    only_clock: bool
    replaces: bool
    withdraws: bool


def text_in_force(state: State, insertions: tuple[Insertion, ...], compacted_at: int) -> str:
    """System text from before a compaction block no longer applies."""
    return apply(state.system.text, [i.patch for i in insertions if i.patch and i.at > compacted_at])


def carry_text(job: Job, state: State, in_force: str) -> TextChange | None:
    system, options = job.request.system, job.options
    if system.extras != state.system.extras and (system.blocks and state.system.blocks):
        raise Rebase("a system block changed in more than its text")
    if system.text == in_force:
        return None
    old, new = in_force.split("\n"), system.text.split("\n")
    hunks = diff(old, new)
    kinds = {hunk.kind for hunk in hunks} - {"blank"}

    def refuse(why: str, hunk: Hunk | None = None) -> Rebase:
        hunk = hunk or next((hunk for hunk in hunks if hunk.kind != "blank"), hunks[0])
        line = next((i for i in hunk.new if new[i].strip()), None)
        quote = new[line] if line is not None else next(filter(str.strip, old[hunk.old.start : hunk.old.stop]), "")
        return Rebase(f"system line {(line or hunk.new.start) + 1} {why}", shorten(quote.strip(), 80))

    if options.instructions == "off":
        raise refuse('changed, and instructions = "off"; "safe" or "supersede" carries changes')
    if not kinds:
        return None
    if not job.may_use("text", state.avoided):
        raise refuse(f"changed, and {job.why_not('text', state.avoided)}")
    if kinds != {"added"} and not job.profile.model.later_system_overrides:
        replacement = next(hunk for hunk in hunks if hunk.kind in ("clock", "replaced"))
        raise refuse("was replaced, and on this model later system text does not override earlier", replacement)
    if "replaced" in kinds and (edit := _first_lasting_edit(old, in_force, system.text, hunks, options)):
        if options.instructions == "safe":
            raise refuse('was removed or reworded; instructions = "supersede" or a volatile pattern carries that', edit)
        if _mostly_new(old, new, hunks):
            raise refuse("changed, and most of the prompt is new", edit)
    regions = _volatile_lines(system.text, options) if kinds != {"clock"} else []
    message = restate(old, new, hunks, regions)
    if not message:
        return None
    return TextChange(message, as_patch(hunks, new), kinds == {"clock"}, kinds != {"added"}, "replaced" in kinds)


def _first_lasting_edit(old: list[str], before: str, after: str, hunks: list[Hunk], options: Options) -> Hunk | None:
    """The first removal or rewording outside what the application declared volatile."""
    stable = _stable_lines(before, options)
    edit = next((h for h in diff(stable, _stable_lines(after, options)) if h.kind == "replaced"), None)
    if edit is None:
        return None
    replaced = [hunk for hunk in hunks if hunk.kind == "replaced"]
    lost = set(filter(str.strip, stable[edit.old.start : edit.old.stop]))
    return next((hunk for hunk in replaced if lost.intersection(old[hunk.old.start : hunk.old.stop])), replaced[0])


def _stable_lines(text: str, options: Options) -> list[str]:
    if BOUNDARY in text:
        text = BOUNDARY_LINE.split(text, maxsplit=1)[0]
    for pattern in (GIT_STATUS, *options.volatile):
        text = pattern.sub("", text)
    return text.split("\n")


def _volatile_lines(text: str, options: Options) -> list[range]:
    regions = []
    for pattern in (GIT_STATUS, *options.volatile):
        line, offset = 0, 0
        for match in pattern.finditer(text):
            line, offset = line + text.count("\n", offset, match.start()), match.start()
            if match[0]:
                regions.append(range(line, line + match[0].rstrip("\n").count("\n") + 1))
    return regions


def _mostly_new(old: list[str], new: list[str], hunks: list[Hunk]) -> bool:
    gone = sum(len(old[index]) for hunk in hunks if hunk.kind == "replaced" for index in hunk.old)
    fresh = sum(len(new[index]) for hunk in hunks if hunk.kind != "clock" for index in hunk.new)
    return 2 * gone > sum(map(len, old)) or 2 * fresh > sum(map(len, new))
