"""Whether signed thinking stays valid across what keepwarm does to a request.

The model thinks once without the placeholder tool and once with it, and each later trial sends that thinking back.
There are two controls: the thinking is accepted when nothing has changed, and refused when the prompt was edited.
"""

from collections.abc import Iterator

from keepwarm.analysis.doctor.trials import (
    FIRST,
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
)
from keepwarm.api.codec import decode
from keepwarm.api.profiles import EFFORT_BETA, INLINE_TOOLS_BETA, TOOL_CHANGES_BETA
from keepwarm.api.prompt import Json
from keepwarm.api.tools import PLACEHOLDER, addition_by_reference, removal
from keepwarm.api.writing import effort_directive
from keepwarm.rewrite.restating import whole_prompt

FORMS: tuple[Form, ...] = ("thinking",)
THOUGHT_TOKENS = 1000
_SYSTEM = "You work out figures for a shop."
_QUESTION = "Call no tool. What is the remainder of 7 to the power 23, divided by 143? Give only the number."
_ADDED_TEXT = whole_prompt(f"{_SYSTEM}\nThe shop closes at six.")


def plan(subject: Subject) -> Iterator[Trial]:
    find, spare, extra = tool("find"), tool("spare"), tool("extra")
    plain, prepared = [find, spare], [find, spare, decode(PLACEHOLDER.definition)]

    yield Trial("thinking", FIRST, _asking(plain))
    yield _fork(UNCHANGED, plain, is_control=True)
    yield _fork("edited prompt", plain, system="You work out figures for a bank.", is_control=True)
    yield _fork("placeholder added", prepared)
    yield _fork("reordered tools", [spare, find])
    yield _fork("system text", plain, message("system", _ADDED_TEXT))
    if subject.profile.can.per_message_effort:
        yield _fork("effort", plain, decode(effort_directive("low")), beta=EFFORT_BETA)
    yield Trial("thinking", "text after the question", _asking(plain, message("system", _ADDED_TEXT)))

    yield Trial("thinking", FIRST, _asking(prepared), placeholder=True)
    yield _fork(UNCHANGED, prepared, placeholder=True, is_control=True)
    yield _fork("placeholder removed", plain, placeholder=True)
    inline = message("system", removal("spare"), definition_of(extra))
    yield _fork("inline", prepared, inline, beta=INLINE_TOOLS_BETA, placeholder=True)
    by_reference = message("system", removal("spare"), addition_by_reference("extra"))
    with_extra = [*prepared, extra | {"defer_loading": True}]
    yield _fork("by reference", with_extra, by_reference, beta=TOOL_CHANGES_BETA, placeholder=True)


def judge(trial: Trial, answer: TrialAnswer, earlier: Earlier) -> Verdict:
    if trial.echoes:
        return "accepted"
    if trial.step == FIRST:
        # A reply that ran out of tokens while it was thinking cannot be sent back as a finished turn.
        is_finished = bool(answer.content) and answer.content[-1]["type"] == "text"
        return "thought" if answer.has_thinking and is_finished else "unclear"
    return "thought" if answer.has_thinking else "unthinking"


def _asking(tools: list[Json], *later: Json) -> Json:
    return {
        "max_tokens": THOUGHT_TOKENS,
        "thinking": {"type": "adaptive"},
        "system": _SYSTEM,
        "tools": tools,
        "messages": [message("user", _QUESTION), *later],
    }


def _fork(
    step: str,
    tools: list[Json],
    *insertions: Json,
    system: str = _SYSTEM,
    beta: str = "",
    placeholder: bool = False,
    is_control: bool = False,
) -> Trial:
    body = _asking(tools, message("assistant"), message("user", "Say OK."), *insertions)
    body |= {"max_tokens": UNREAD_REPLY_TOKENS, "system": system}
    return Trial("thinking", step, body, (beta,) if beta else (), placeholder, is_control, echoes=True)
