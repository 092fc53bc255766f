"""The stored form of a conversation's state, with a bounded memory cache in front."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw, msgpack, structs

from keepwarm.api.memo import Memo
from keepwarm.api.messages import read_message
from keepwarm.api.system import Split, System, read_system
from keepwarm.api.tools import Tool, read_tool
from keepwarm.rewrite.deferral_state import Deferral
from keepwarm.rewrite.state import Insertion, Patch, Route, State
from keepwarm.store import blobs
from keepwarm.store.base import Database
from keepwarm.store.blobs import Node, branch, leaf, sequence

Tools = tuple[Tool, ...]
_LINES_PER_LEAF = 32
_MEMORY_BYTES = 64 * 2**20


class _Flags(msgspec.Struct, omit_defaults=True):
    effort: str | None = None
    prepared: bool = msgspec.field(default=False, name="armed")
    betas: tuple[str, ...] = ()
    tool_betas: tuple[str, ...] = ()
    avoided: frozenset[Route] = frozenset()
    parameters: dict[str, str] = {}
    announcement: str = ""
    split_sections: frozenset[int] = frozenset()


class _StoredInsertion(msgspec.Struct, array_like=True):
    at: int
    prefix: int
    anchor: bytes
    source: bytes
    patch: Patch
    replaces: bool
    withdraws: bool


class _Part(NamedTuple):
    """One field of State that is large enough to be shared between states."""

    field: str
    write: Callable[[Any], Node]
    read: Callable[[Node], Any]


_pack = msgpack.Encoder(order="deterministic").encode


def _write_blocks(header: object, blocks: tuple[bytes, ...]) -> Node:
    return branch([leaf(_pack(header)), *(blobs.text(block, rb"\n", _LINES_PER_LEAF) for block in blocks)])


def _read_blocks(node: Node) -> tuple[Any, tuple[bytes, ...]]:
    header, *blocks = (child.content() for child in node.children or ())
    return msgpack.decode(header), tuple(blocks)


def _read_system(node: Node) -> System:
    is_string, blocks = _read_blocks(node)
    return structs.replace(read_system([*map(Raw, blocks)])[0], is_string=is_string, blocks=blocks)


def _write_split(split: Split | None) -> Node:
    return _write_blocks(split and (split.origins, split.static), split.blocks if split else ())


def _read_split(node: Node) -> Split | None:
    header, blocks = _read_blocks(node)
    return Split.of(blocks, *header) if header else None


def _write_insertions(insertions: tuple[Insertion, ...]) -> Node:
    stored = ((i.at, i.prefix, i.anchor, i.source, i.patch, i.replaces, i.withdraws) for i in insertions)
    return sequence([leaf(_pack(fields)) for fields in stored])


def _read_insertions(node: Node) -> tuple[Insertion, ...]:
    stored = (msgpack.decode(data, type=_StoredInsertion) for data in node.leaves())
    return tuple(Insertion(message=read_message(fields.source), **structs.asdict(fields)) for fields in stored)


def _write_deferral(deferral: Deferral | None) -> Node:
    if deferral is None:
        return branch([])
    lists = (sequence([leaf(_pack(item)) for item in items]) for items in (deferral.searches, deferral.notices))
    return branch([leaf(_pack(deferral.catalogue)), leaf(_pack(deferral.loaded)), *lists])


def _read_deferral(node: Node) -> Deferral | None:
    parts = [[Raw(data) for data in child.leaves()] for child in node.children or ()]
    return msgpack.decode(_pack([*parts[0], *parts[1], *parts[2:]]), type=Deferral) if parts else None


def _write_tools(tools: Tools) -> Node:
    return sequence([leaf(tool.definition) for tool in tools])


def _write_definitions(tools: Tools) -> Node:
    """Each leaf's address is the tool's digest."""
    return sequence([Node(bytes.fromhex(tool.digest), tool.canonical) for tool in tools])


class Turns:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._memo: Memo[Any] = Memo(_MEMORY_BYTES)
        self._parts = (
            _Part("tools", _write_tools, self._read_tools),
            _Part("deferred", _write_tools, self._read_tools),
            _Part("system", lambda system: _write_blocks(system.is_string, system.blocks), _read_system),
            _Part("split", _write_split, _read_split),
            _Part("insertions", _write_insertions, _read_insertions),
            _Part(
                "stripped",
                lambda clues: leaf(_pack(clues)),
                lambda node: msgpack.decode(node.content(), type=frozenset[int]),
            ),
            _Part(
                "touched",
                lambda touched: sequence([leaf(_pack(item)) for item in touched.items()]),
                lambda node: dict(map(msgpack.decode, node.leaves())),
            ),
            # A state that was stored before a part existed ends without it, so new parts go last.
            _Part("deferral", _write_deferral, _read_deferral),
        )

    def write_state(self, state: State, parent: bytes | None) -> Node:
        """Parts that the parent's state shares are referred to, not written again."""
        before, digests = self._stored_state(parent) if parent else (None, ())
        flags = _Flags(**{name: getattr(state, name) for name in _Flags.__struct_fields__})
        nodes = [leaf(_pack(flags))]
        for index, part in enumerate(self._parts, start=1):
            value = getattr(state, part.field)
            is_stored = index < len(digests) and getattr(before, part.field) == value
            nodes.append(Node(digests[index]) if is_stored else part.write(value))
        root = branch(nodes)
        self._memo.put(root.digest, (state, [node.digest for node in nodes]), _weight(state))
        return root

    def write_tools(self, offered: Tools, declared: Tools) -> Node:
        first = _write_definitions(offered)
        root = branch([first, first if declared == offered else _write_definitions(declared)])
        self._memo.put(root.digest, (offered, declared), _tools_weight(declared))
        return root

    def state(self, digest: bytes) -> State:
        return self._stored_state(digest)[0]

    def tools(self, digest: bytes) -> tuple[Tools, Tools]:
        """What was on offer, and what was declared."""
        if (found := self._memo.get(digest)) is None:
            offered, declared = (self._part(node.digest, self._read_tools) for node in self._children(digest))
            found = self._memo.put(digest, (offered, declared), _tools_weight(declared))
        return found  # type: ignore[no-any-return]

    def _stored_state(self, digest: bytes) -> tuple[State, list[bytes]]:
        if (found := self._memo.get(digest)) is None:
            digests = [node.digest for node in self._children(digest)]
            flags = self._part(digests[0], lambda node: msgpack.decode(node.content(), type=_Flags), "flags")
            parts = {p.field: self._part(d, p.read, p.field) for p, d in zip(self._parts, digests[1:], strict=False)}
            state = State(**parts, **structs.asdict(flags))
            found = self._memo.put(digest, (state, digests), _weight(state))
        return found  # type: ignore[no-any-return]

    def _children(self, digest: bytes) -> list[Node]:
        with self._database.reading() as connection:
            return list(blobs.get(connection, digest, depth=1).children or ())

    def _part(self, digest: bytes, read: Callable[[Node], Any], kind: str = "tools") -> Any:
        if (found := self._memo.get((kind, digest))) is None:
            with self._database.reading() as connection:
                node = blobs.get(connection, digest)
            found = self._memo.put((kind, digest), (read(node),), 500 + 2 * sum(map(len, node.leaves())))
        return found[0]

    def _read_tools(self, node: Node) -> Tools:
        return tuple(
            self._memo.get(data) or self._memo.put(data, read_tool(data), 500 + 2 * len(data)) for data in node.leaves()
        )


def _tools_weight(tools: Tools) -> int:
    return 500 + sum([400 + len(tool.definition) for tool in tools])


def _weight(state: State) -> int:
    insertions = sum([1000 + 2 * len(insertion.source) for insertion in state.insertions])
    system = state.system.size * (3 if state.split else 2)
    others = 100 * len(state.stripped) + (state.deferral.size if state.deferral else 0)
    return _tools_weight(state.tools + state.deferred) + system + insertions + others
