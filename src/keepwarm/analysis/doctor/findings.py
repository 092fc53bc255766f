"""What each answer shows, and the settings that follow."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from keepwarm.analysis.doctor.trials import HEAD_WORD, LATE_WORD, WITH_THE_PLACEHOLDER, Form, Trial, TrialStep
from keepwarm.api.profiles import UNKNOWN_PLATFORM, Profile
from keepwarm.api.usage import Usage
from keepwarm.errors import KeepwarmError

Verdict = Literal["written", "kept", "missed", "ignored", "refused", "uncached"]
_NEW_PLATFORM = "custom"


class TrialAnswer(NamedTuple):
    usage: Usage = Usage()
    text: str = ""
    refusal: str | None = None  # the message of a 400
    cost_usd: float | None = 0.0


@dataclass(frozen=True, slots=True)
class TrialResult:
    trial: Trial
    answer: TrialAnswer
    verdict: Verdict


def examine(trials: list[Trial], send: Callable[[Trial], TrialAnswer]) -> Iterator[TrialResult]:
    """A conversation whose first request is refused goes no further."""
    first = control = previous = TrialAnswer()
    for trial in trials:
        if first.refusal is not None and trial.step != "first request":
            continue
        answer = send(trial)
        if trial.step == "first request":
            first = answer
        elif trial.step == "no change":
            control = answer
        if answer.refusal is not None and trial.form == "plain" and trial.step in ("first request", "no change"):
            raise KeepwarmError(f"The upstream refuses even an ordinary request: {answer.refusal}. Check --model.")
        verdict = _verdict(trial.step, answer, first.usage, control.usage)
        is_still_billed = trial.step == "cleared" and answer.usage.prompt >= previous.usage.prompt
        yield TrialResult(trial, answer, "ignored" if is_still_billed and verdict != "refused" else verdict)
        previous = answer


def _verdict(step: TrialStep, answer: TrialAnswer, first: Usage, control: Usage) -> Verdict:
    if answer.refusal is not None:
        return "refused"
    if step == "first request":
        return "written" if first.cached else "uncached"
    # A change that adds no token to the prompt never reached the model.
    if step != "no change" and answer.usage.prompt <= control.prompt:
        return "ignored"
    if step == "system text" and HEAD_WORD in answer.text.lower() and LATE_WORD not in answer.text.lower():
        return "ignored"
    if not 0 < first.cached <= control.read:
        return "uncached"
    return "kept" if answer.usage.read >= first.cached else "missed"


def overrides(findings: list[TrialResult], profile: Profile, host: str) -> str:
    """keepwarm.toml text that makes the profile agree with the findings. Empty if it already does."""
    text = _works(findings, "plain", "system text")
    inline = _works(findings, "inline", "add", "redefine", "remove")
    tools = inline or _works(findings, "by reference", "add", "remove")
    if tools is False and inline is None:
        tools = None
    found = {"system_messages": tools or text, "tool_changes_by_reference": tools, "inline_tool_definitions": inline}
    if any(f.verdict == "refused" for f in findings if (f.trial.form, f.trial.step) == ("plain", "deferred load")):
        found["tool_search"] = False
    if text:  # Without system text there is none for one turn either.
        found["turn_scoped_system"] = _works(findings, "turn-scoped", "system text", "cleared")
    # A workaround is turned on only where the real thing fails.
    invented, tagged = _works(findings, "invented result", "add"), _works(findings, "tagged text", "system text")
    found["invented_tool_results"] = None if invented and tools is not False else invented
    found["tagged_system_text"] = None if tagged and text is not False else tagged

    model: dict[str, Any] = {}
    platform: dict[str, Any] = {}
    for name, works in found.items():
        if works is False and getattr(profile.can, name):
            # The trial cannot tell whether model or platform is at fault, and this covers other models too.
            platform[name] = False
        elif works and not profile.model.ignores_system_messages:
            model |= {} if getattr(profile.model, name) else {name: True}
            platform |= {} if getattr(profile.platform, name) else {name: True}
    platform_name = profile.platform_name
    if platform and platform_name == UNKNOWN_PLATFORM:
        platform_name, platform = _NEW_PLATFORM, {"hosts": [host], **platform}
    tables = {
        "": {"instructions": "off"} if tools and text is False else {},
        f"[models.{_toml(profile.model_id)}]\n": model,
        f"[platforms.{_toml(platform_name)}]\n": platform,
    }
    return "\n".join(
        heading + "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())
        for heading, table in tables.items()
        if table
    )


def _works(findings: list[TrialResult], form: Form, *steps: TrialStep) -> bool | None:
    """As keepwarm would send them, which is with the placeholder. None if the cache gave nothing to judge by."""
    verdicts = {
        finding.verdict
        for finding in findings
        if (finding.trial.form, finding.trial.placeholder) == (form, form in WITH_THE_PLACEHOLDER)
        and finding.trial.step in ("first request", *steps)
    }
    if verdicts & {"refused", "ignored", "missed"}:
        return False
    return None if "uncached" in verdicts or not verdicts else True


def _toml(value: object) -> str:
    """These strings, booleans and lists are written as in JSON."""
    return json.dumps(value, ensure_ascii=False)
