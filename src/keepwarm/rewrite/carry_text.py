"""Carrying system prompt changes. Appended text erases nothing, so by default only harmless changes are carried."""

import re
from dataclasses import dataclass
from operator import eq
from typing import Literal

from keepwarm.api.trims import is_subsequence
from keepwarm.rewrite import restating
from keepwarm.rewrite.clocks import Times, lasting_words, ticks
from keepwarm.rewrite.declared_parts import Outline, outline
from keepwarm.rewrite.inputs import Inputs, Rebase
from keepwarm.rewrite.reasons import Why
from keepwarm.rewrite.state import Insertion, State
from keepwarm.rewrite.text_diff import apply, diff
from keepwarm.text import shorten

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。\uff01\uff1f])")
_BRIEF_LINE = 120  # characters
_MAX_CLOCK_TRIALS = 200  # Each reads a stretch of text with a slow pattern.

# `appended` is an addition at the very end, which cannot change the scope or order of what came before.
Kind = Literal["clock", "appended", "added", "declared", "edited"]


@dataclass(frozen=True, slots=True)
class TextChange:
    kind: Kind
    statements: tuple[str, ...]
    parts: tuple[str, ...] = ()  # those of them that restate a declared part

    @property
    def overrides(self) -> bool:
        """The model must prefer it to earlier text."""
        return self.kind != "appended"

    @property
    def is_only_the_time(self) -> bool:
        """A clock is restated with its whole line, and a line of several sentences may hold a rule as well."""
        lines = [statement.removeprefix(restating.CLOCK).strip() for statement in self.statements]
        is_brief = all(len(line) <= _BRIEF_LINE and not _SENTENCE_END.search(line) for line in lines)
        return self.kind == "clock" and is_brief

    @property
    def withdraws(self) -> bool:
        """The earlier text holds something, other than a stale clock, that the client no longer says."""
        return self.kind in ("declared", "edited")


def text_in_force(state: State, insertions: tuple[Insertion, ...], compacted_at: int) -> str:
    """System text from before a compaction block no longer applies."""
    return apply(state.system.text, [i.patch for i in insertions if i.patch and i.at > compacted_at])


def carry_text(inputs: Inputs, state: State, in_force: str, times: Times) -> TextChange | None:
    system, options = inputs.request.system, inputs.options
    if system.extras != state.system.extras and (system.blocks and state.system.blocks):
        raise Rebase(Why.system_block_changed())
    if system.text == in_force or system.text.rstrip() == in_force.rstrip():
        return None

    parent = inputs.parent
    is_a_named_users = parent is not None and parent.trusted and parent.unnamed is None

    def refuse(why: Why) -> Rebase:
        line, quote = _first_change(in_force, system.text)
        # The quote goes into a header, and a line that only the earlier prompt had may be another person's.
        may_quote = is_a_named_users or quote.removesuffix("...") in system.text
        return Rebase(
            why(Why.system_changed_at(f"line {line - inputs.preface.lines_added}")), quote if may_quote else ""
        )

    if options.instructions == "off":
        raise refuse(Why.instructions_off)
    if not inputs.may_use("text", state.avoided):
        raise refuse(inputs.why_not("text", state.avoided))
    change = _classify(inputs, in_force, system.text, times)
    if change.overrides and not (inputs.profile.model.later_system_overrides or inputs.voice.has_its_own_text):
        raise refuse(Why.cannot_override)
    if change.kind == "edited" and options.instructions == "safe":
        names_no_user = parent is not None and parent.unnamed is not None
        raise refuse(Why.reworded_unnamed if names_no_user else Why.reworded)
    if inputs.request.has_system_text_of_its_own and not change.is_only_the_time:
        raise refuse(Why.own_system_message)
    follows_a_question = inputs.request.has_new_input_before(len(inputs.request.messages))
    is_undeclared_text = change.kind != "clock" and not change.parts
    if inputs.profile.model.text_after_a_question_stops_thinking and follows_a_question and is_undeclared_text:
        raise refuse(Why.would_stop_thinking)
    return change


def withdraws_nothing(old: str, new: str, times: Times) -> bool:
    """Whether `new` still says all of `old`, in the same order, apart from what time it is."""
    later, kept = iter(new.split("\n")), set(new.split("\n"))
    trials = iter(range(_MAX_CLOCK_TRIALS))

    def grew_or_ticked(line: str) -> bool:
        sentences, words = [*filter(None, _SENTENCE_END.split(line.rstrip()))], lasting_words(line)
        for other in later:
            if other in earlier or not _has_in_order(other, words):
                continue
            may_have_ticked = abs(len(line) - len(other)) < 40 and next(trials, None) is not None
            is_long_enough = len(other) >= len(line.rstrip())
            has_grown = is_long_enough and is_subsequence(_SENTENCE_END.split(other.rstrip()), sentences, eq)
            if has_grown or (may_have_ticked and ticks(line, other, times) is not None):
                return True
        return False

    earlier = set(old.split("\n"))
    return all(line in later if line in kept else grew_or_ticked(line) for line in filter(str.strip, old.split("\n")))


def _has_in_order(line: str, words: list[str]) -> bool:
    at = 0
    return all((at := line.find(word, at) + 1) for word in words)


def _classify(inputs: Inputs, old: str, new: str, times: Times) -> TextChange:
    if clocks := ticks(old, new, times):
        return TextChange("clock", tuple(dict.fromkeys(restating.clock_line(new, offset) for offset in clocks)))
    before, after = outline(old, inputs.options.volatile), outline(new, inputs.options.volatile)
    kind: Kind
    if withdraws_nothing(old, new, times):
        kind = "appended" if new.startswith(old.rstrip()) else "added"
    elif withdraws_nothing("".join(before.lasting), "".join(after.lasting), times):
        kind = "declared"
    else:
        kind = "edited"
    if statements := _changed_parts(before, after, old, times):
        parts = tuple(statement for statement in statements if not statement.startswith(restating.CLOCK))
        return TextChange("declared" if kind == "edited" else kind, statements, parts)
    if not new.strip():
        raise Rebase(Why.system_removed())
    return TextChange(kind, (restating.whole_prompt(new),))


def _changed_parts(before: Outline, after: Outline, old: str, times: Times) -> tuple[str, ...] | None:
    """None unless only declared parts and clocks changed, and each part can be named."""
    if not after.parts or (len(before.parts), before.has_boundary) != (len(after.parts), after.has_boundary):
        return None
    pieces = [piece for pair in zip(after.lasting, [*after.parts, ""], strict=True) for piece in pair]
    if after.has_boundary:
        pieces[-2] = ""  # The closing part is on lines of its own.
    text, statements, start = "".join(pieces), list[str | None](), 0
    for index, (was, now) in enumerate(zip(before.lasting, after.lasting, strict=True)):
        if (clocks := ticks(was, now, times)) is None:
            return None
        statements += [restating.clock_line(text, start + offset) for offset in clocks]
        start += len(now) + len(pieces[2 * index + 1])
    for index, (was, now) in enumerate(zip(before.parts, after.parts, strict=True), start=1):
        if was == now:
            continue
        is_closing = after.has_boundary and index == len(after.parts)
        statements.append(restating.closing_part(was, now) if is_closing else restating.volatile_part(was, now, old))
        if statements[-1] is None:
            return None
    return tuple(dict.fromkeys(filter(None, statements)))


def _first_change(before: str, after: str) -> tuple[int, str]:
    """The number of the first line that changed, and its words."""
    old, new = before.split("\n"), after.split("\n")
    hunks = diff(old, new)
    for hunk in hunks:
        for index in hunk.new:
            if new[index].strip():
                return index + 1, shorten(new[index].strip(), 80)
        for index in hunk.old:
            if old[index].strip():
                return hunk.new.start + 1, shorten(old[index].strip(), 80)
    return hunks[0].new.start + 1, ""
