"""What keepwarm remembers of a request, so that the next one can extend it."""

from functools import cached_property
from typing import Literal

from msgspec import Struct, msgpack, structs

from keepwarm.api.markers import MESSAGES, SYSTEM, Marker
from keepwarm.api.messages import Message
from keepwarm.api.request import Request
from keepwarm.api.system import Split, System
from keepwarm.api.tools import PLACEHOLDER, SEARCH_NAMES, Loaded, Tool
from keepwarm.api.usage import Usage
from keepwarm.rewrite.deferral_state import Deferral

Route = Literal["tools", "text", "effort", "markers", "turn-scoped", "defer", "hour"]
NO_TEXT, ALL_TEXT = frozenset[int](), frozenset({SYSTEM, MESSAGES})  # as `State.split_sections`
# How much an earlier request has in common with this one: its conversation, only its owner, or not even that.
Kinship = Literal["conversation", "owner", "stranger"]
Patch = tuple[tuple[int, int, tuple[str, ...]], ...]  # replace lines [start:end] of the system prompt


class Insertion(Struct, frozen=True):
    """A system message of keepwarm's, exactly as it went out. It sits before the client's message `at`."""

    at: int
    prefix: int  # of the client's messages before it
    anchor: bytes  # the digest of the one just before it
    source: bytes
    message: Message
    patch: Patch = ()
    replaces: bool = False  # its text takes the place of earlier text
    withdraws: bool = False  # and that was more than a clock


class State(Struct, frozen=True, dict=True):
    """What the API has seen of a conversation besides the client's messages. Most requests leave it as it is."""

    tools: tuple[Tool, ...] = ()  # the head's loaded tools, then the deferred ones that must stay declared
    deferred: tuple[Tool, ...] = ()  # last passed through; the server's own search may have loaded one since
    system: System = System()
    split: Split | None = None
    insertions: tuple[Insertion, ...] = ()
    effort: str | None = None  # top-level, as on the wire
    prepared: bool = False  # the tool-change beta and a deferred tool go with every request
    betas: tuple[str, ...] = ()  # others that go with every request
    tool_betas: tuple[str, ...] = ()  # the client's, for built-in tools that may outlive them on the wire
    avoided: frozenset[Route] = frozenset()
    stripped: frozenset[int] = frozenset()  # clues of thinking that keepwarm invalidated
    touched: dict[str, str] = {}  # tools that keepwarm changed, with the client's own last change of each
    parameters: dict[str, str] = {}  # the client's, of those that the cache depends on
    deferral: Deferral | None = None  # if keepwarm defers its tools
    announcement: str = ""  # of the tag for system text, at the start of `system`
    split_sections: frozenset[int] = NO_TEXT  # those whose long texts are split

    @cached_property
    def in_prompt(self) -> Loaded:
        return Loaded.among(self.tools)

    @property
    def definitions(self) -> list[Tool]:
        """Every tool that stays on the wire, whether in `tools` or in an insertion, and whether offered or not."""
        inline = [event.tool for insertion in self.insertions for event in insertion.message.events if event.tool]
        return [*self.tools, *inline]


class Spot(Struct, frozen=True, array_like=True, gc=False):
    """A block of the client's messages."""

    message: int
    block: int
    prefix: int


class Spelling(Struct, frozen=True, array_like=True):
    """How a request's messages were spelled on the wire."""

    digest: int = 0  # of all of them
    new: tuple[tuple[bytes, bytes], ...] = ()  # each message's digest and spelling, unless an earlier request has them


class Kept(Struct, frozen=True, array_like=True):
    """The messages that patient history sent and stored."""

    count: int = 0
    digest: int = 0
    holding_cost: float = 0  # since the last trim, in uncached tokens
    own_prefix: int = 0  # of the client's own messages, if trims were held back


class Cleared(Struct, frozen=True, array_like=True, gc=False):
    """What `context_management` had the server clear from the history. No request shows it, but each reply does.

    Whenever the amount moves, the cached messages are lost, with keepwarm or without.
    """

    tokens: int = 0
    moves: int = 0  # how many requests in a row, up to this one, had another amount than the one before

    def then(self, tokens: int) -> "Cleared":
        return Cleared(tokens, self.moves + 1 if tokens and tokens != self.tokens else 0)

    @property
    def keeps_moving(self) -> bool:
        return self.moves > 1


class Trace(Struct, array_like=True):
    """The small part that differs on every request. It is stored by position: only ever append fields."""

    end: int = 0
    tail: tuple[Spot, ...] = ()  # the last few blocks, last first
    entries: tuple[Spot, ...] = ()  # where it left cache entries
    markers: tuple[Marker, ...] = ()  # kept only if a later request may have to repeat this one
    lifetime: int = 0  # seconds; 0 if it cached nothing
    tools_form: int = 0
    system_form: int = 0
    proof: int = 0  # a strong clue that only this conversation has
    altered: bool = False  # Its thinking would not be valid without keepwarm.
    rewritten_from: int | None = None  # thinking from this message on was signed over insertions or pinned forms
    unused_1: object = 0
    unused_2: object = False
    unused_3: object = 0
    compacted_at: int = -1
    head_unknown: bool = False  # it continued a thread that began without keepwarm
    started: float = 0  # Unix time
    app: int = 0
    depth: int = 0
    outline: bytes = b""  # of its newest messages
    unused_4: object = None
    run_began: float = 0  # when the conversation last found its cache cold
    text_stated: float = 0  # when the client last sent the system text that is in force, less turn-scoped messages
    parts: int = 0  # a hash of what it said of the declared parts, if that was turn-scoped
    part_changes: int = 0  # one bit for each recent request, the newest lowest: whether a declared part changed
    spelling: Spelling = Spelling()
    kept: Kept = Kept()
    sent_forms: tuple[int, ...] = ()  # of the client's tools and system, if a stage changed them before planning
    lines_added: int = 0  # by that stage, at the start of the system prompt
    is_by_price: bool = False  # it was a rebase that keepwarm chose
    head_is_unmarked: bool = False  # by the client
    sketch: bytes = b""  # of a first request's messages, if they are large and not cached
    edit_left_a_note: bool = False  # The first message that the client edited says that something was left out.
    could_not_change_tools: bool = False  # on its model
    sighting: bytes = b""  # the class of each stretch of it; see cost/sightings.py
    landmarks: tuple[tuple[int, ...], ...] = ()  # the places that the next request should look up
    estimated_tokens: int = 0
    cleared: Cleared = Cleared()
    platform: str = ""  # One store may serve several, and `advise` has to rehearse each request on its own.
    ends_in_a_prefill: bool = False
    customer: int = 0  # see `Owner`

    def has_the_head_of(self, request: Request) -> bool:
        return self.tools_form == request.tools.form and self.system_form == request.system.form

    def as_sent(self) -> "Trace":
        """With the forms of the client's own head, where a feature had changed that."""
        if not self.sent_forms:
            return self
        return structs.replace(self, tools_form=self.sent_forms[0], system_form=self.sent_forms[1])


class Turn(Struct, frozen=True):
    state: State
    offered: tuple[Tool, ...]  # what the client had on offer at the end of the request
    declared: tuple[Tool, ...]  # its last definition of each name, on offer or not
    trace: Trace

    @property
    def own_tools(self) -> tuple[Tool, ...]:
        """`declared`, without what deferral added."""
        if self.state.deferral is None:
            return self.declared
        return tuple(tool for tool in self.declared if tool.name not in (*SEARCH_NAMES, PLACEHOLDER.name))


class Unnamed(Struct, frozen=True):
    """What a request that names no user withdraws of its parent's, and that may be another person's."""

    withdraws_text: bool
    personal_tools: frozenset[str]  # digests


class Parent(Struct, frozen=True):
    """The request whose reply this one echoes."""

    turn: Turn
    echo: int  # the index of the assistant turn that echoes it
    trusted: bool = True  # certainly the same conversation, and the same owner's
    bypassed: bool = False  # the conversation went on without keepwarm since
    age: float = 0  # seconds since it, or a refresh of it, began
    usage: Usage | None = None
    kinship: Kinship = "conversation"
    proof: int = 0  # see `Trace.proof`
    unnamed: Unnamed | None = None  # None if the user is named
    is_a_guess: bool = False  # The two only resemble each other, as they do if both hold a stock reply.

    def times(self, now: float) -> tuple[float, float]:
        """When the system text in force was last sent, and now."""
        return self.turn.trace.text_stated or now - self.age, now

    @property
    def warm(self) -> bool:
        return self.age < self.turn.trace.lifetime


class Change(Struct, frozen=True, omit_defaults=True):
    """One line of the ledger. docs/store.md lists the kinds."""

    kind: str
    outcome: Literal["carried", "rebased", "waiting", "forwarded", "applied"]
    name: str = ""
    detail: str = ""
    old: str = ""  # digests of tool definitions
    new: str = ""


read_trace = msgpack.Decoder(Trace).decode
