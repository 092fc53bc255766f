"""Sending a recording's requests to the emulator, and listing where its answers differ from the recorded ones."""

from contextlib import suppress
from typing import NamedTuple

from keepwarm.analysis.doctor.examination import examine
from keepwarm.analysis.doctor.recording import Recording
from keepwarm.analysis.doctor.trials import Trial, TrialAnswer, TrialResult
from keepwarm.api.codec import encode
from keepwarm.emulator import Emulator
from keepwarm.errors import KeepwarmError

# The emulator only estimates tokens, so a size differs only if it is out by both of these.
_SHARE_OUT, _TOKENS_OUT = 0.25, 50


class Difference(NamedTuple):
    kind: str  # "result", or "size" if only the prompt's tokens differ
    recorded: TrialResult
    emulated: TrialResult | None  # None if the emulator refused the conversation's first request


class _Emulated:
    """The emulator as an upstream. It thinks its own thoughts, since it cannot check the real API's signatures."""

    def __init__(self, emulator: Emulator, model: str) -> None:
        self._emulator, self._model = emulator, model

    def send(self, trial: Trial) -> TrialAnswer:
        headers = {"x-api-key": "dummy", "anthropic-beta": ",".join(trial.betas)}
        self._emulator.handle("POST", "/v1/messages", headers, encode(trial.body | {"model": self._model}))
        entry = self._emulator.requests[-1]
        if entry.usage is None or entry.reply is None:
            return TrialAnswer(refusal=entry.error)
        return TrialAnswer(entry.usage, entry.reply["content"])

    def send_overlapping(self, streamed: Trial, follower: Trial) -> tuple[TrialAnswer, TrialAnswer]:
        return self.send(streamed), self.send(follower)

    def wait(self, seconds: float) -> None:
        self._emulator.advance(max(0, seconds))


def differences(recording: Recording, emulator: Emulator) -> list[Difference]:
    emulated: dict[object, TrialResult] = {}
    trials = [result.trial for result in recording.results]
    with suppress(KeepwarmError):  # The emulator refused an ordinary request, which is listed like any other answer.
        for result in examine(trials, _Emulated(emulator, recording.heading.model)):
            emulated[_name(result.trial)] = result
    found = []
    for recorded in recording.results:
        other = emulated.get(_name(recorded.trial))
        if other is None or other.verdict != recorded.verdict:
            found.append(Difference("result", recorded, other))
        elif _differs_in_size(recorded, other):
            found.append(Difference("size", recorded, other))
    return found


def _name(trial: Trial) -> object:
    return trial.conversation, trial.step, trial.repeat


def _differs_in_size(recorded: TrialResult, emulated: TrialResult) -> bool:
    """A trial that sends thinking back has other thinking on each side."""
    size = recorded.answer.usage.prompt
    is_far_out = abs(emulated.answer.usage.prompt - size) > max(_TOKENS_OUT, _SHARE_OUT * size)
    return is_far_out and not recorded.trial.echoes
