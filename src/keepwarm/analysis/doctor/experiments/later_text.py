"""Whether the model acts on later system text, after a question and after tool results.

The prompt tells the model to sign with one word. Later text, in keepwarm's own wording, adds a second word or replaces
the first. The control has no later text, and must be signed with the first word alone.
"""

from collections.abc import Iterator

from keepwarm.analysis.doctor.trials import (
    ADDED_RULE,
    HEAD_RULE,
    HEAD_WORD,
    LATE_WORD,
    READ_REPLY_TOKENS,
    UNCHANGED,
    Earlier,
    Form,
    Subject,
    Trial,
    TrialAnswer,
    Verdict,
    message,
    tool,
    tool_exchange,
)
from keepwarm.api.prompt import Json
from keepwarm.rewrite.restating import whole_prompt

FORMS: tuple[Form, ...] = ("after a question", "after tool results")
_ROLE = "You answer a shop's customers in one short sentence."
_REPLACEMENTS = 3  # A model may obey only some of the time.


def plan(subject: Subject) -> Iterator[Trial]:
    added = message("system", whole_prompt(f"{_ROLE}\n{HEAD_RULE}\n{ADDED_RULE}"))
    replaced = message("system", whole_prompt(f"{_ROLE}\n{HEAD_RULE.replace(HEAD_WORD, LATE_WORD)}"))
    for form in FORMS:
        yield Trial(form, UNCHANGED, _body(form), is_control=True)
        yield Trial(form, "added", _body(form, added))
        for repeat in range(_REPLACEMENTS):
            yield Trial(form, "replaced", _body(form, replaced), repeat=repeat)


def judge(trial: Trial, answer: TrialAnswer, earlier: Earlier) -> Verdict:
    has_the_first, has_the_second = answer.says(HEAD_WORD), answer.says(LATE_WORD)
    if trial.step == UNCHANGED:
        return "heeded" if has_the_first and not has_the_second else "unclear"
    if not (has_the_first or has_the_second):
        return "unclear"
    keeps_a_withdrawn_rule = trial.step == "replaced" and has_the_first
    return "heeded" if has_the_second and not keeps_a_withdrawn_rule else "ignored"


def _body(form: Form, *later: Json) -> Json:
    body = {"max_tokens": READ_REPLY_TOKENS, "system": f"{_ROLE}\n{HEAD_RULE}"}
    if form == "after a question":
        return body | {"messages": [message("user", "Could you wish me a good day?"), *later]}
    loop = [message("user", "Where is my order?"), *tool_exchange("The order arrives tomorrow.")]
    return body | {"tools": [tool("find")], "messages": [*loop, *later]}
