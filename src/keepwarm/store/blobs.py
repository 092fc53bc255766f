"""Content-addressed trees. The content decides where each piece ends, so an edit leaves most pieces shared."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import blake2b, sha256
from typing import Any

from keepwarm.errors import ConversationForgotten, StoreDamaged
from keepwarm.store.base import Connection, slots

DIGEST_BYTES = 32
LOCK = "blobs"  # shared around `put`, exclusive around `release`
_FAN_OUT = 16
_BATCH = 500


@dataclass(slots=True)
class Node:
    """A leaf has `data`, a branch has `children`, and a reference to what is already stored has neither."""

    digest: bytes
    data: bytes | Callable[[], bytes] | None = None
    children: "Sequence[Node] | None" = None

    def leaves(self) -> Iterator[bytes]:
        if isinstance(self.data, bytes):
            yield self.data
        for child in self.children or ():
            yield from child.leaves()

    def content(self) -> bytes:
        return b"".join(self.leaves())


def leaf(data: bytes) -> Node:
    return Node(sha256(data).digest(), data)


def branch(children: Sequence[Node]) -> Node:
    return Node(_branch_digest(b"".join([child.digest for child in children])), None, children)


def _branch_digest(digests: bytes) -> bytes:
    return blake2b(digests, digest_size=DIGEST_BYTES).digest()


def sequence(nodes: Sequence[Node]) -> Node:
    while len(nodes) > _FAN_OUT:
        nodes = [branch(group) for group in _groups(nodes, lambda node: node.digest[0] % _FAN_OUT == 0)]
    return branch(nodes)


def text(data: bytes, separator: bytes, per_leaf: int = 1) -> Node:
    """`content()` gives `data` back exactly."""
    first, *rest = data.split(separator)
    pieces = [first, *(separator + piece for piece in rest)]
    if per_leaf > 1:
        pieces = [b"".join(group) for group in _groups(pieces, lambda piece: zlib.crc32(piece) % per_leaf == 0)]
    return sequence([leaf(piece) for piece in pieces])


def _groups(items: Iterable[Any], ends_group: Callable[[Any], bool]) -> Iterator[list[Any]]:
    group = []
    for item in items:
        group.append(item)
        if len(group) > 1 and ends_group(item):
            yield group
            group = []
    if group:
        yield group


def put(connection: Connection, holder: bytes, roots: Sequence[Node]) -> None:
    """Store what is new of each tree, and keep the trees for as long as `holder` lasts."""
    holds = {(holder, root.digest) for root in roots}
    rows: dict[bytes, tuple[bytes, int, bytes]] = {}
    level = {root.digest: root for root in roots}
    while level:
        stored = {row[0] for row in rows_for(connection, "SELECT digest FROM blobs WHERE digest IN ({})", [*level])}
        fresh = [node for digest, node in level.items() if digest not in stored and digest not in rows]
        level = {}
        for node in fresh:
            if node.children is not None:
                rows[node.digest] = (node.digest, 1, b"".join(child.digest for child in node.children))
                holds.update((node.digest, child.digest) for child in node.children)
                level |= {child.digest: child for child in node.children}
            elif node.data is not None:
                data = node.data() if callable(node.data) else node.data
                rows[node.digest] = (node.digest, 0, zlib.compress(data, 1))
            else:
                raise ConversationForgotten
    # In one order, so that two writers of the same pieces cannot deadlock.
    connection.executemany(
        "INSERT INTO blobs (digest, is_branch, data) VALUES (?, ?, ?) ON CONFLICT DO NOTHING", sorted(rows.values())
    )
    connection.executemany("INSERT INTO holds (holder, digest) VALUES (?, ?) ON CONFLICT DO NOTHING", sorted(holds))


def get(connection: Connection, digest: bytes, depth: int = -1) -> Node:
    """The tree, or its top `depth` levels."""
    nodes = {digest: Node(digest)}
    level = [digest]
    while level and depth:
        rows = rows_for(connection, "SELECT digest, is_branch, data FROM blobs WHERE digest IN ({})", level)
        if len(rows) < len(level):
            raise StoreDamaged("part of a conversation's state is missing")
        level, depth = [], depth - 1
        for key, is_branch, data in rows:
            if not is_branch:
                nodes[key].data = _inflate(data)
                continue
            if _branch_digest(data) != key:
                raise StoreDamaged("part of a conversation's state is altered")
            keys = [data[at : at + DIGEST_BYTES] for at in range(0, len(data), DIGEST_BYTES)]
            level += [child for child in dict.fromkeys(keys) if child not in nodes]
            nodes[key].children = [nodes.setdefault(child, Node(child)) for child in keys]
    return nodes[digest]


def release(connection: Connection, holders: list[bytes]) -> None:
    """Let go of what `holders` kept, and delete whatever nothing else keeps."""
    unheld = """DELETE FROM blobs WHERE digest IN ({})
        AND NOT EXISTS (SELECT 1 FROM holds WHERE holds.digest = blobs.digest) RETURNING digest"""
    while holders:
        held = rows_for(connection, "DELETE FROM holds WHERE holder IN ({}) RETURNING digest", holders)
        holders = [row[0] for row in rows_for(connection, unheld, [*{row[0] for row in held}])]


def _inflate(data: bytes) -> bytes:
    try:
        return zlib.decompress(data)
    except zlib.error as error:
        raise StoreDamaged(error) from error


def rows_for(connection: Connection, query: str, digests: Sequence[Any]) -> list[Any]:
    """The rows of a query whose `IN ({})` stands for any number of digests."""
    batches = [digests[start : start + _BATCH] for start in range(0, len(digests), _BATCH)]
    return [row for batch in batches for row in connection.execute(query.format(slots(batch)), batch).fetchall()]
