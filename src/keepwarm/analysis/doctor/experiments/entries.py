"""Whether the upstream takes markers, when an entry can first be read, and whether one can last for an hour."""

from collections.abc import Iterator

from keepwarm.analysis.doctor.trials import (
    FIRST,
    MARKER,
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
from keepwarm.api.limits import SHORT
from keepwarm.api.prompt import Json

FORMS: tuple[Form, ...] = ("markers", "fan-out", "one hour")
_WAIT_SECONDS = SHORT + 60  # A lifetime is only a minimum.


def plan_markers() -> Iterator[Trial]:
    """These go before all others, which are sent without markers if the upstream refuses them."""
    yield Trial("markers", "no marker", _body("Be brief.", None), is_control=True)
    yield Trial("markers", "a marker", _body("Be brief.", MARKER))


def plan(subject: Subject) -> Iterator[Trial]:
    shared = _body(subject.cacheable_text("fan-out"), MARKER)
    # The trial after a streamed one is sent as soon as its headers arrive, which is when keepwarm ends a wait.
    yield Trial("fan-out", FIRST, shared | {"stream": True})
    yield Trial("fan-out", "at the headers", shared)
    yield Trial("fan-out", "after the reply", shared, is_control=True)

    short = _body(subject.cacheable_text("five minutes"), MARKER)
    long = _body(subject.cacheable_text("one hour"), MARKER | {"ttl": "1h"})
    yield Trial("one hour", "five minutes", short, is_control=True)
    yield Trial("one hour", FIRST, long)
    if subject.waits:
        yield Trial("one hour", "five minutes, later", short, is_control=True, wait_seconds=_WAIT_SECONDS)
        yield Trial("one hour", "one hour, later", long)


def judge(trial: Trial, answer: TrialAnswer, earlier: Earlier) -> Verdict:
    usage = answer.usage
    if trial.form == "markers":
        return "accepted"
    if not usage.cached:
        return "uncached"
    match trial.form, trial.step:
        case "one hour", "first request":
            return "written" if usage.write_1h else "ignored"
        case _, "first request" | "five minutes":
            return "written"
        case _, "five minutes, later":
            return "unclear" if usage.read else "expired"
    return "kept" if usage.read else "missed"


def _body(system: str, marker: dict[str, str] | None) -> Json:
    block = text(system) | ({"cache_control": marker} if marker else {})
    return {"max_tokens": UNREAD_REPLY_TOKENS, "system": [block], "messages": [message("user", "Say OK.")]}
