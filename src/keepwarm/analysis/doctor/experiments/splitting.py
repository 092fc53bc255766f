"""Whether the upstream joins adjacent text blocks with nothing, judged by the tokens that it bills.

One text is sent whole and then in many blocks, in the system prompt and in a user message. keepwarm splits after line
breaks, where white space that the upstream added could merge into the same token. So the text is also split between
words, where it could not. The control is the whole text with one character added at each of those places.
"""

from collections.abc import Iterator

from keepwarm.analysis.doctor.trials import (
    FIRST,
    UNREAD_REPLY_TOKENS,
    Earlier,
    Form,
    Subject,
    Trial,
    TrialAnswer,
    Verdict,
    message,
    text,
)
from keepwarm.api.prompt import Json

FORMS: tuple[Form, ...] = ("split text",)
_CONTROL = "characters added"
_WORDS = ("the", "shop", "sends", "each", "order", "within", "a", "week", "of", "payment", "by", "post", "anywhere")
_PARTS = 48
# It is well under half, to catch an upstream that separates only the blocks of the system prompt, or of a message.
_SHARE_OF_THE_CONTROL = 0.25


def plan(subject: Subject) -> Iterator[Trial]:
    # The lines differ in length, so that an upstream which rounds the count of each block does not always round up.
    lines = [" ".join(_WORDS[(7 * line + at) % len(_WORDS)] for at in range(1 + line % 5)) for line in range(_PARTS)]
    after_line_breaks = [f"{line} here\n" for line in lines] + ["Say OK."]
    between_words = "".join(after_line_breaks).replace(" here\n", "| here\n").split("|")
    yield Trial("split text", FIRST, _body(["".join(between_words)]))
    yield Trial("split text", _CONTROL, _body(["\n".join(between_words)]), is_control=True)
    yield Trial("split text", "after line breaks", _body(after_line_breaks))
    yield Trial("split text", "between words", _body(between_words))


def judge(trial: Trial, answer: TrialAnswer, earlier: Earlier) -> Verdict:
    if trial.step == FIRST:
        return "accepted"
    whole = earlier[FIRST].answer.usage.prompt
    difference = answer.usage.prompt - whole
    if trial.step == _CONTROL:
        return "differs" if difference >= _PARTS else "unclear"
    if _CONTROL not in earlier or earlier[_CONTROL].verdict != "differs":
        return "unclear"
    added_by_the_control = earlier[_CONTROL].answer.usage.prompt - whole
    return "same" if abs(difference) < _SHARE_OF_THE_CONTROL * added_by_the_control else "differs"


def _body(parts: list[str]) -> Json:
    return {"max_tokens": UNREAD_REPLY_TOKENS, "system": [*map(text, parts)], "messages": [message("user", *parts)]}
