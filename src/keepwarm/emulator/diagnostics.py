"""Cache diagnostics: where a request first departs from an earlier one. It compares requests, not bills."""

from msgspec import Struct

from keepwarm.api.prompt import Json, digest_of, settings_of
from keepwarm.emulator.admission import Admitted

_MOST_FINGERPRINTS = 1000


class _Fingerprint(Struct):
    model: str
    settings: bytes
    segments: dict[str, list[bytes]]
    tokens: int


class Diagnostics:
    def __init__(self) -> None:
        self._seen: dict[str, _Fingerprint] = {}

    def compare(self, admitted: Admitted, message_id: str) -> Json | None:
        """Remember this request under its reply's id, and return the reply's `diagnostics`."""
        call, reading = admitted.call, admitted.reading
        segments: dict[str, list[bytes]] = {"tools": [bytes([reading.has_deferred])], "system": [], "messages": []}
        for block in reading.blocks:
            if block.shown:
                segments[block.segment].append(block.digest + block.spelling)
        settings = digest_of(settings_of(reading, call.betas))
        now = self._seen[message_id] = _Fingerprint(call.profile.model_id, settings, segments, admitted.prompt.tokens)
        if len(self._seen) > _MOST_FINGERPRINTS:
            del self._seen[next(iter(self._seen))]

        previous_id = call.request["diagnostics"].get("previous_message_id")
        if previous_id is None:
            return None
        before = self._seen.get(previous_id)
        if before is None:
            return {"cache_miss_reason": {"type": "previous_message_not_found"}}
        changed, shared = ("model", 0) if before.model != now.model else _first_change(before, now)
        if changed:
            kept = admitted.prompt.positions[shared - 1].tokens if shared else 0
            missed = max(0, before.tokens - kept)
            return {"cache_miss_reason": {"type": f"{changed}_changed", "cache_missed_input_tokens": missed}}
        return {"cache_miss_reason": {"type": "unavailable"}} if before.settings != now.settings else None


def _first_change(before: _Fingerprint, now: _Fingerprint) -> tuple[str | None, int]:
    """The segment that changed, and how many blocks come before the change."""
    shared = -1  # The tools segment opens with a flag, not a block.
    for name, old in before.segments.items():
        new = now.segments[name]
        same = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new)))
        shared += same
        if same < len(old) or (name != "messages" and same < len(new)):
            return name, max(0, shared)
    return None, shared
