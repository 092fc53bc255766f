"""One credential's prompt cache, under the rules that make an entry come late or go early."""

import time
from collections import deque
from typing import NamedTuple

from keepwarm.api.cache import Found, PromptCache
from keepwarm.api.prompt import Prompt
from keepwarm.api.usage import Usage
from keepwarm.emulator.admission import for_five_minutes
from keepwarm.emulator.rules import Rules


class _LateWrite(NamedTuple):
    readable_at: float  # in real time, since the stream's pause is real
    prompt: Prompt
    found: Found
    started: float


class UpstreamCache(PromptCache):
    def __init__(self, rules: Rules | None = None) -> None:
        super().__init__()
        self._rules = rules or Rules()
        self._late: deque[_LateWrite] = deque()

    def read(self, prompt: Prompt, now: float) -> Found:
        while self._late and self._late[0].readable_at <= time.monotonic():
            late = self._late.popleft()
            super().write(late.prompt, late.found, late.started)
        return super().read(self._as_kept(prompt), now) if self._rules.keeps_entries else Found()

    def write(self, prompt: Prompt, found: Found, started: float, *, after_seconds: float = 0) -> Usage:
        kept = self._as_kept(prompt)
        if kept is prompt and not after_seconds:
            return super().write(prompt, found, started)
        self._late.append(_LateWrite(time.monotonic() + after_seconds, kept, found, started))
        return PromptCache().write(prompt, found, started)  # The bill is for what was asked, whatever is kept.

    def _as_kept(self, prompt: Prompt) -> Prompt:
        return prompt if self._rules.keeps_1h else for_five_minutes(prompt)
