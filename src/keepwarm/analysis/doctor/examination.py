"""A run of the doctor: which trials it has, what they may cost, and the order of sending and judging them."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any, Protocol

from msgspec import structs

from keepwarm.analysis.doctor.experiments import changes, entries, later_text, splitting, thinking
from keepwarm.analysis.doctor.trials import (
    FIRST,
    UNCHANGED,
    Earlier,
    Form,
    Subject,
    Trial,
    TrialAnswer,
    TrialResult,
    Verdict,
    message,
)
from keepwarm.api.codec import encode
from keepwarm.api.profiles import Profile
from keepwarm.api.usage import Usage, cost_usd, terms_of, total_usd
from keepwarm.errors import KeepwarmError
from keepwarm.text import shorten

_EXPERIMENTS = (changes, thinking, later_text, splitting, entries)
_JUDGES = {form: experiment.judge for experiment in _EXPERIMENTS for form in experiment.FORMS}
_ORDINARY = (("markers", "no marker"), ("plain", FIRST), ("plain", UNCHANGED))
_HIDDEN_TOKENS = 800  # the API's own tool prompt, at its longest
_FEWEST_BYTES_PER_TOKEN = 2.5


class Upstream(Protocol):
    def send(self, trial: Trial) -> TrialAnswer: ...

    def send_overlapping(self, streamed: Trial, follower: Trial) -> tuple[TrialAnswer, TrialAnswer]:
        """The follower is sent as soon as the headers of the streamed one have come."""

    def wait(self, seconds: float) -> None: ...


def plan_trials(subject: Subject) -> list[Trial]:
    return [*entries.plan_markers(), *(trial for experiment in _EXPERIMENTS for trial in experiment.plan(subject))]


def most_usd(trials: list[Trial], profile: Profile, upstream: str) -> float | None:
    terms = terms_of(profile, {}, upstream)
    return total_usd([cost_usd(most_tokens(trial), profile.model, terms) for trial in trials])


def most_tokens(trial: Trial) -> Usage:
    """An estimate of the worst case: nothing is read from the cache, and every reply is as long as allowed."""
    body, output = encode(trial.body), trial.body["max_tokens"]
    prompt = round(len(body) / _FEWEST_BYTES_PER_TOKEN)
    prompt += _HIDDEN_TOKENS if "tools" in trial.body else 0
    prompt += thinking.THOUGHT_TOKENS if trial.echoes else 0
    if b'"ttl":"1h"' in body:
        return Usage(write_1h=prompt, output=output)
    return Usage(write_5m=prompt, output=output) if b'"cache_control"' in body else Usage(input=prompt, output=output)


def examine(trials: list[Trial], upstream: Upstream) -> Iterator[TrialResult]:
    conversations: defaultdict[tuple[Form, bool], dict[str, TrialResult]] = defaultdict(dict)
    markers_are_refused = False
    waiting = iter(trials)
    for planned in waiting:
        earlier = conversations[planned.conversation]
        if _has_nothing_to_build_on(planned, earlier):
            continue
        together = [planned, *islice(waiting, 1)] if planned.body.get("stream") else [planned]
        sent = [_as_sent(trial, earlier, takes_markers=not markers_are_refused) for trial in together]
        if planned.wait_seconds:
            upstream.wait(planned.wait_seconds)
        answers = upstream.send_overlapping(*sent) if len(sent) > 1 else [upstream.send(sent[0])]
        for trial, answer in zip(sent, answers, strict=True):
            is_refused = answer.refusal is not None
            verdict: Verdict = "refused" if is_refused else _JUDGES[trial.form](trial, answer, earlier)
            earlier[trial.step] = TrialResult(trial, answer, verdict)
            yield earlier[trial.step]
            if answer.refusal is not None and (trial.form, trial.step) in _ORDINARY:
                words = shorten(answer.refusal, 300)
                raise KeepwarmError(f"The upstream refuses even an ordinary request: {words}. Check --model.")
            markers_are_refused |= is_refused and trial.form == "markers"


def _has_nothing_to_build_on(trial: Trial, earlier: Earlier) -> bool:
    """A conversation goes no further if its first request was refused, or brought no thinking to send back."""
    return FIRST in earlier and earlier[FIRST].verdict in ("refused", "unclear")


def _as_sent(trial: Trial, earlier: Earlier, *, takes_markers: bool) -> Trial:
    body = trial.body if takes_markers else _without_markers(trial.body)
    if trial.echoes:
        question, _, *later = body["messages"]
        body = body | {"messages": [question, message("assistant", *earlier[FIRST].answer.content), *later]}
    return structs.replace(trial, body=body)


def _without_markers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_markers(inner) for key, inner in value.items() if key != "cache_control"}
    return [*map(_without_markers, value)] if isinstance(value, list) else value
