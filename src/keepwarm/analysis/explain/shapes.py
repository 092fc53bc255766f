"""The tools, system prompt and parameters that new versions of Claude Code log for each request."""

from functools import lru_cache, partial

from keepwarm.analysis.explain.misses import Finding
from keepwarm.analysis.explain.prompts import MALFORMED, View, head_differences
from keepwarm.analysis.explain.transcripts import Transcript, TranscriptCall
from keepwarm.api.codec import decode, encode
from keepwarm.api.profiles import Profiles
from keepwarm.api.request import Reader, Unreadable
from keepwarm.api.tools import Tool


class Shapes:
    def __init__(self, transcript: Transcript, profiles: Profiles) -> None:
        self.tools: dict[str, tuple[Tool, ...]] = {}
        self._transcript = transcript
        self._view = lru_cache(maxsize=8)(partial(_lay_out, transcript, profiles))

    def view(self, call: TranscriptCall) -> View | None:
        sent = self._transcript.sent.get(call.request or "")
        return self._view(sent.shape_hash, bytes(sent.params)) if sent else None

    def note_tools(self, call: TranscriptCall) -> str:
        if not (view := self.view(call)):
            return ""
        shape = self._transcript.sent[call.request or ""].shape_hash
        self.tools[shape] = view.request.tools.loaded
        return shape

    def differences(self, before: TranscriptCall, call: TranscriptCall) -> list[Finding] | None:
        old, new = self.view(before), self.view(call)
        if not (old and new):
            return None
        findings = [] if old is new else [*head_differences(old, new)]
        was, now = (self._transcript.sent[each.request or ""] for each in (before, call))
        if now.base == was.id and now.keep < was.keep + len(was.tail):
            findings.append(Finding("history_changed", f"the history changed at messages.{now.keep}"))
        return findings


def _lay_out(transcript: Transcript, profiles: Profiles, shape: str, parameters: bytes) -> View | None:
    try:
        body = decode(parameters) | transcript.shapes[shape] | {"messages": [{"role": "user", "content": "."}]}
        request = Reader().read(encode(body), tuple(body.get("betas") or ()))
        return View(request, profiles.get(request.model))
    except (Unreadable, *MALFORMED):
        return None
