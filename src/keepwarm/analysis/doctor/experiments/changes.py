"""Whether the cache is kept across each kind of change.

Each form opens a conversation, and each change is a fork of it. The control is a fork that changes nothing. The
changes are written here and not by the planner, which might find a rebase cheaper for so short a prompt.
"""

from collections.abc import Iterator

from keepwarm.analysis.doctor.trials import (
    ADDED_RULE,
    FIRST,
    HEAD_RULE,
    HEAD_WORD,
    LATE_WORD,
    MARKER,
    READ_REPLY_TOKENS,
    UNCHANGED,
    UNREAD_REPLY_TOKENS,
    Earlier,
    Form,
    Subject,
    Trial,
    TrialAnswer,
    Verdict,
    definition_of,
    message,
    tool,
    tool_exchange,
)
from keepwarm.api.codec import decode
from keepwarm.api.profiles import EFFORT_BETA, INLINE_TOOLS_BETA, TOOL_CHANGES_BETA, TURN_SCOPED_BETA, Profile
from keepwarm.api.prompt import Json
from keepwarm.api.tools import PLACEHOLDER, addition_by_reference, removal
from keepwarm.api.writing import effort_directive
from keepwarm.features.workarounds import wording
from keepwarm.rewrite.restating import SOURCE

_CHANGES: dict[Form, tuple[str, ...]] = {
    "plain": ("system text", "deferred load", "many tool calls"),
    "inline": ("add", "redefine", "remove", "deferred load", "system text"),
    "by reference": ("add", "remove"),
    "turn-scoped": ("system text", "cleared"),
    "effort": ("effort",),
    "invented result": ("add",),
    "tagged text": ("system text",),
}
FORMS = tuple(_CHANGES)
_BETAS: dict[Form, tuple[str, ...]] = {
    "inline": (INLINE_TOOLS_BETA,),
    "by reference": (TOOL_CHANGES_BETA,),
    "turn-scoped": (TURN_SCOPED_BETA,),
    "effort": (EFFORT_BETA,),
}
_NATIVE_TOOL_CHANGES = ("inline", "by reference")
WITH_THE_PLACEHOLDER = (*_NATIVE_TOOL_CHANGES, "invented result")
_MANY_CALLS = 11  # With their results, these are more blocks than a marker looks back over.


def plan(subject: Subject) -> Iterator[Trial]:
    for form in FORMS:
        if _is_worth_trying(subject.profile, form):
            yield from _conversation(subject, form, placeholder=form in WITH_THE_PLACEHOLDER)
        if form in _NATIVE_TOOL_CHANGES:
            yield from _conversation(subject, form, placeholder=False)


def judge(trial: Trial, answer: TrialAnswer, earlier: Earlier) -> Verdict:
    usage = answer.usage
    if trial.step == FIRST:
        return "written" if usage.cached else "uncached"
    if trial.step != UNCHANGED and UNCHANGED not in earlier:
        return "unclear"
    first = earlier[FIRST].answer.usage
    control = usage if trial.step == UNCHANGED else earlier[UNCHANGED].answer.usage
    # A change that adds no token to the prompt never reached the model. An effort is not text, so it may add none.
    if trial.step not in (UNCHANGED, "effort") and usage.prompt <= control.prompt:
        return "ignored"
    if trial.step == "system text" and answer.says(HEAD_WORD) and not answer.says(LATE_WORD):
        return "ignored"
    if trial.step == "cleared" and "system text" in earlier:
        is_still_billed = usage.prompt >= earlier["system text"].answer.usage.prompt
        if is_still_billed:
            return "ignored"
    if not 0 < first.cached <= control.read:
        return "uncached"
    return "kept" if usage.read >= first.cached else "missed"


def _conversation(subject: Subject, form: Form, *, placeholder: bool) -> Iterator[Trial]:
    system = f"{subject.cacheable_text(f'{form}, {placeholder}')}\n\n{HEAD_RULE}"
    if form == "tagged text":
        system = wording.ANNOUNCEMENT + system
    declared = [tool("find"), tool("spare"), *([decode(PLACEHOLDER.definition)] if placeholder else [])]
    for number, step in enumerate((FIRST, UNCHANGED, *_CHANGES[form])):
        adds_by_name = step == "deferred load" or (step == "add" and form != "inline")
        body = {
            "max_tokens": READ_REPLY_TOKENS if step == "system text" else UNREAD_REPLY_TOKENS,
            "system": system,
            "tools": [*declared, tool("extra") | {"defer_loading": True}] if adds_by_name else declared,
            "messages": _history(step, number) + _insertions(form, step),
        }
        if form == "effort":
            body["thinking"] = {"type": "adaptive"}
        yield Trial(form, step, body, _BETAS.get(form, ()), placeholder, is_control=step == UNCHANGED)


def _is_worth_trying(profile: Profile, form: Form) -> bool:
    """A workaround is for a model that lacks the real thing, or is known to do as well without it."""
    match form:
        case "effort":
            return profile.can.per_message_effort
        case "invented result":
            return not profile.model.tool_changes_by_reference
        case "tagged text":
            return profile.model.tagged_system_text or not profile.model.system_messages
    return True


def _history(step: str, number: int) -> list[Json]:
    """The application's own messages, with a marker on the last."""
    match step:
        case "first request":
            later = []
        case "deferred load":
            later = tool_exchange([{"type": "tool_reference", "tool_name": "extra"}])
        case "many tool calls":
            later = tool_exchange(*["None."] * _MANY_CALLS)
        case _:
            # Each fork gets its own digit, so that none can read what another wrote, and all are equally long.
            later = [message("assistant", f"OK. {HEAD_WORD}"), message("user", f"{number}. Call no tool. Say OK.")]
    messages = [message("user", "Say OK."), *later]
    messages[-1]["content"][-1]["cache_control"] = MARKER
    return messages


def _insertions(form: Form, step: str) -> list[Json]:
    """What keepwarm would add to carry the change."""
    match form, step:
        case "invented result", "add":
            return [*map(decode, wording.invented_exchange("load_doctor", ["extra"]))]
        case "by reference", "add":
            return [message("system", addition_by_reference("extra"))]
        case _, "add":
            return [message("system", definition_of(tool("extra")))]
        case _, "redefine":
            return [message("system", definition_of(tool("spare", "a refund")))]
        case _, "remove":
            return [message("system", removal("spare"))]
        case _, "effort":
            return [decode(effort_directive("low"))]
        case _, "system text" | "cleared":
            return _system_text(form, step)
    return []


def _system_text(form: Form, step: str) -> list[Json]:
    said = f"{SOURCE} {ADDED_RULE}"
    if form == "tagged text":
        return [decode(wording.tagged_message([said]))]
    if form != "turn-scoped":
        return [message("system", said)]
    # It is longer than the turns that follow, so the prompt shrinks once it is cleared.
    scoped = message("system", said + " This text is for one turn." * 20) | {"clear_at": "next_user_message"}
    return [scoped, message("assistant", "OK."), message("user", "OK.")] if step == "cleared" else [scoped]
