"""A recorded conversation, read back from the store and checked against its digests."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from keepwarm.cost.decision import Choices
from keepwarm.engine import Wire
from keepwarm.errors import KeepwarmError, StoreError
from keepwarm.rewrite.reasons import Reason, Why
from keepwarm.rewrite.state import Route
from keepwarm.store import queries
from keepwarm.store.ledger import Ledger, Row
from keepwarm.text import printable, shorten


class Setbacks(Struct, frozen=True):
    """What the upstream's refusals had taught keepwarm by the last attempt. The names are those of `Inputs`."""

    rejected: frozenset[Route] = frozenset()
    missing: frozenset[Route] = frozenset()
    force_rebase: Reason | None = None
    state_was_lost: bool = False


class Envelope(Struct):
    path: str
    platform: str
    version: str | None
    side_request: bool
    betas: tuple[str, ...]
    wire_betas: tuple[str, ...]
    late_betas: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()
    names_user: bool = False  # in a header, whose value is not kept
    flushes: bool = False
    leaves_thinking_behind: bool = False
    setbacks: Setbacks = Setbacks()
    choices: Choices | None = None
    settings: dict[str, Any] = {}  # those that shape a wire request


class Recorded(NamedTuple):
    row: Row
    envelope: Envelope
    request: bytes
    wire: Wire
    reply: bytes


def find_rows(ledger: Ledger, conversation: str) -> list[Row]:
    """The start of an id will do. Keep-alive refreshes are included."""
    shown = shorten(printable(conversation), 80)
    found = queries.conversations_starting(ledger.database, shown)
    if len(found) != 1 and shown not in found:
        raise KeepwarmError(
            f"{'More than one' if found else 'No'} conversation in {ledger.database.name} has an id that starts with "
            f"{shown!r}. Take the id from the keepwarm-conversation header, `keepwarm explain` or the dashboard."
        )
    rows = queries.rows_of(ledger, found[0])
    if not any(row.recording for row in rows):
        raise KeepwarmError(f"Conversation {found[0]} was not recorded. Run the gateway with --record to replay later.")
    return rows


def settings_of(ledger: Ledger, rows: list[Row]) -> dict[str, Any]:
    return next((item.envelope.settings for item in read(ledger, rows) if isinstance(item, Recorded)), {})


def read(ledger: Ledger, rows: list[Row]) -> Iterator[Recorded | Row]:
    """One at a time, since each holds the whole history. A bare row is a refresh, or was not recorded."""
    for row in rows:
        if row.kind == "refresh" or (recording := ledger.recording(row)) is None:
            yield row
            continue
        if recording.tree().digest != row.recording:
            raise StoreError(f"A recording of {row.conversation} does not match its digest. Restore a backup.")
        envelope = _read_envelope(recording.headers)
        yield Recorded(row, envelope, recording.request, Wire(recording.wire, envelope.wire_betas), recording.reply)


def _read_envelope(source: bytes) -> Envelope:
    """Stores of format 10 and before hold a reason as words, which are empty where there is none."""
    fields = msgspec.json.decode(source)
    for holder, name in ((fields.get("setbacks"), "force_rebase"), (fields.get("choices"), "rebase")):
        if holder and isinstance(words := holder.get(name), str):
            holder[name] = Why.in_words(words) if words else None
    return msgspec.json.decode(msgspec.json.encode(fields), type=Envelope)
