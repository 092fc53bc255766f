"""Tool calls, each with the version that was in force when the model made it."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import islice

import msgspec
from msgspec import Struct

from keepwarm.api.codec import fingerprint
from keepwarm.errors import KeepwarmError
from keepwarm.labels import stored_labels
from keepwarm.lineage.parents import Owner
from keepwarm.store import calls, chats, users, versions
from keepwarm.store.base import Database
from keepwarm.store.ledger import Ledger, Row
from keepwarm.store.spending import Selection
from keepwarm.text import printable


class ToolCall(Struct, frozen=True, kw_only=True):
    at: float  # when its result was sent
    name: str
    version: int | None  # This and the digest are None if the ledger does not show the tool in force.
    digest: str | None
    failed: bool
    conversation: str
    request: int  # the one whose reply made the call, or if the ledger lacks that, the one that brought the result
    app: str


class _ToolboxMemory(Struct):
    """The part of a toolbox's memory of a conversation that leads to the ledger."""

    first_calls: dict[str, str] = {}


def newest_calls(
    ledger: Ledger,
    selection: Selection,
    limit: int,
    *,
    failed: bool,
    name: str | None = None,
    conversations: Sequence[str] = (),
) -> list[ToolCall]:
    """Newest first. With `failed`, only those whose result was marked as an error."""
    found = calls.results_newest_first(ledger.database, selection, conversations, name, failed=failed)
    wanted = (call for call in _calls_in(ledger, found) if name in (None, call.name) and (call.failed or not failed))
    return [*islice(wanted, limit)]


def _calls_in(ledger: Ledger, found: Iterator[calls.Results]) -> Iterator[ToolCall]:
    @cache
    def digests_in(tools: bytes | None) -> dict[str, str]:
        return {tool.name: tool.digest for tool in ledger.tools_in_force(Row(conversation="", started=0, tools=tools))}

    @cache
    def number_of(name: str, digest: str | None) -> int | None:
        return versions.number(ledger.database, name, digest) if digest else None

    seen: set[tuple[int, str]] = set()
    for each in found:
        # A request that is sent again, as after an outage, brings the same results again.
        if each.parent and (each.parent, each.results) in seen:
            continue
        seen.add((each.parent or 0, each.results))
        place = calls.place_of(ledger.database, each.parent) if each.parent else None
        place = place or calls.place_of(ledger.database, each.id)
        if place is None:  # It was forgotten just now.
            continue
        for name, failed in reversed(msgspec.json.decode(each.results, type=list[tuple[str, bool]])):
            digest = digests_in(each.tools).get(name)
            yield ToolCall(
                at=each.started,
                name=name,
                version=number_of(name, digest),
                digest=digest,
                failed=failed,
                conversation=place.conversation,
                request=place.number,
                app=stored_labels(each.labels).get("app", ""),
            )


def ledger_conversations(database: Database, conversation: str) -> list[str]:
    """The ledger's ids for one of its own, or for a toolbox's. That has several if its history was ever replaced."""
    conversation = printable(conversation)
    if calls.has_conversation(database, conversation):
        return [conversation]
    memory = chats.load_memory(database, conversation)
    call_ids = msgspec.json.decode(memory, type=_ToolboxMemory).first_calls.values() if memory else ()
    # A toolbox's conversation that was given no id is known by the id of its first call.
    clues = [fingerprint(each.encode()) for each in (*call_ids, conversation)]
    keys = [Owner(secret, 0, 0).strong(clue) for secret in users.upstream_secrets(database) for clue in clues]
    if found := calls.conversations_with_clues(database, keys):
        return found
    if memory:
        raise KeepwarmError(
            f"{conversation} is a toolbox's conversation, but none of its calls passed a gateway or middleware on "
            f"this store. `keepwarm tools log --conversation` still shows its changes."
        )
    raise KeepwarmError(
        f"There is no conversation {conversation} in {database.name}. "
        "Give the id in the keepwarm-conversation response header, or that of a toolbox's conversation."
    )
