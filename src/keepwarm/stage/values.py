"""The frozen values that pass from stage to stage."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from keepwarm.api.bill import Course
from keepwarm.api.codec import Pieces, joined
from keepwarm.api.markers import Marker
from keepwarm.api.request import Request
from keepwarm.cost.cache_map import Entry, Run
from keepwarm.cost.decision import Choices, Decision
from keepwarm.cost.survey import Snapshot
from keepwarm.lineage.parents import Clue, Match, Owner
from keepwarm.rewrite.inputs import Action, Inputs, Plan
from keepwarm.rewrite.recovery import Remedy
from keepwarm.rewrite.state import Change, Cleared
from keepwarm.stage.call import Call
from keepwarm.store.ledger import Arm, Row
from keepwarm.store.prefixes import Prefixes
from keepwarm.store.sightings import Sightings


class Wire(NamedTuple):
    """What goes upstream."""

    pieces: Pieces
    betas: tuple[str, ...]
    is_for_all_users: bool = False  # It goes without the header that names the caller's customer.

    @property
    def body(self) -> bytes:
        return joined(self.pieces)

    def is_same_as(self, other: "Wire") -> bool:
        """However each is divided into pieces."""
        return self.betas == other.betas and self.body == other.body


class Rewriter(Protocol):
    """Changes one reply on its way to the client. The ledger and the next request's clues see the original."""

    def whole(self, body: bytes, /) -> bytes: ...

    def chunk(self, data: bytes, /, *, is_last: bool) -> bytes:
        """Part of an event stream, which may end anywhere."""


class Patience(NamedTuple):
    """What patient history has to store of a request."""

    start: int  # The messages before this one are stored already.
    new: list[tuple[bytes, bytes]]  # the key and the source of each from there on
    unheld: "Intent | None"  # as it was before trims were held back, if any are


class Intent(Struct, frozen=True):
    """A request that keepwarm has read, with what the stages so far have found and decided."""

    call: Call
    inputs: Inputs  # all that the planner will be given
    owner: Owner
    conversation: str
    match: Match | None = None
    arm: Arm = "keepwarm"
    labels: Mapping[str, str] = {}
    notes: tuple[Change, ...] = ()  # for the ledger and the response header
    patience: Patience | None = None
    trim_because: str = ""  # why patient history may hold nothing back
    plan: Plan | None = None
    remedy: Remedy | None = None  # why it is being sent again
    rewriters: tuple[Callable[[], Rewriter], ...] = ()
    unprefaced: Request | None = None  # the request before `announce` and `defer` changed it
    original: Request | None = None  # after the policy, if a later stage has changed it
    prefixes: Prefixes | None = None
    sightings: Sightings | None = None
    snapshot: Snapshot | None = None
    decision: Decision | None = None
    run: Run = Run()
    recorded_choices: Choices | None = None  # for a replay
    sent_markers: list[Marker] = []  # the client's, on its own request

    @property
    def as_sent(self) -> Request:
        return self.original or self.inputs.request


class Reply(Struct, frozen=True):
    """What keepwarm saw of the upstream's answer."""

    status: int = 0
    model: str = ""
    usage: Mapping[str, Any] = {}  # as the API gave it
    course: Course | None = None
    clues: list[Clue] = []  # those that are not stored yet
    recorded: bytes | None = None  # all of it, under `record`
    began: float = 0  # when the response began
    id: str = ""
    cleared_tokens: int = 0
    has_thinking: bool = False  # It held signed thinking.


class Unstored(NamedTuple):
    """A request that is sent while the store is down, and may be stored later."""

    call: Call
    started: float
    owner: Owner
    continues: int | None  # the key of its conversation's last entry in the backlog


class Exchange(Struct, frozen=True):
    """A request that is ready to send, and in the end its reply."""

    call: Call
    wire: Wire
    action: Action = "passed"
    reason: str = ""
    row: Row | None = None  # None if nothing of it is stored
    intent: Intent | None = None  # None if it goes as it came
    reply: Reply = Reply()
    plain_wire: Wire | None = None  # While the store is down, what to send if `wire` is refused.
    unstored: Unstored | None = None
    last_resort: Intent | None = None  # What to send with the client's own `drop_block`, where `wire` asks for a 400.
    claims: tuple[int, ...] = ()  # on cold prefixes, which other requests wait for
    waited: bool = False  # for another request's claim
    entries: Mapping[int, Entry] = {}  # what it writes or renews in the cache map
    cleared: Cleared = Cleared()
    later_passes_gained: float = 0  # from any marker, in uncached tokens, if server tools ran
    hour_was_refused: bool = False  # It asked for an hour, and the upstream wrote five minutes.
    renewable: Mapping[int, int] = {}  # the keys that a refresh would renew, in prompt order, with their lifetimes
