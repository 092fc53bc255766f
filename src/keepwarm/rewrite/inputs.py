"""What goes into the reconciler, and what comes out."""

from typing import Literal

from msgspec import Struct

from keepwarm.api.codec import Pieces, joined
from keepwarm.api.layout import At, Layout, as_sent
from keepwarm.api.markers import Marker
from keepwarm.api.profiles import UNKNOWN_PLATFORM, Profile
from keepwarm.api.request import Request
from keepwarm.api.tools import Tool
from keepwarm.cost.cache_map import CacheMap, Entry, NothingKnown, View, Warm, World
from keepwarm.cost.outlook import Outlook
from keepwarm.rewrite.declared_parts import Pattern
from keepwarm.rewrite.deferral_state import Deferral
from keepwarm.rewrite.state import Change, Kept, Parent, Route, Spelling, Turn

Action = Literal["new", "unchanged", "marked", "carried", "rebased", "passed"]


class Options(Struct, frozen=True):
    instructions: Literal["safe", "supersede", "off"] = "safe"
    volatile: tuple[Pattern, ...] = ()
    ttl: Literal["auto", "5m", "1h"] = "auto"  # only cost/lifetimes.py reads it
    stale_thinking: Literal["error", "strip"] = "error"
    markers: Literal["auto", "keep", "off"] = "auto"
    workarounds: bool = False
    store_is_fleeting: bool = False  # Each instance has a store of its own, and may see just one request.


class Choices(Struct, frozen=True):
    """What a plan owed to other conversations. A recording keeps it, so that a replay can make the same plan."""

    markers: list[Marker]
    cuts: tuple[int, ...] = ()
    rebase: str = ""  # the reason, if it rebased by price
    prepared: bool = True


class Inputs(Struct, frozen=True):
    """All that the planner knows of one request."""

    request: Request
    parent: Parent | None
    profile: Profile
    options: Options = Options()
    recent_head: tuple[Tool, ...] = ()  # the same tools, as another conversation of this owner first sent them
    rejected: frozenset[Route] = frozenset()  # the upstream refused these lately
    missing: frozenset[Route] = frozenset()  # these keep missing the cache; new conversations avoid them
    withdrawn: frozenset[str] = frozenset()  # digests whose text must leave the wire
    late_betas: tuple[str, ...] = ()  # betas that this client is known to add partway
    side_request: bool = False  # its tail is not worth caching
    purpose: Literal["messages", "count", "batch"] = "messages"  # nothing is stored of the last two
    governed: bool = False  # a policy or patient history changed the request before the reconciler saw it
    spelling: Spelling = Spelling()
    kept: Kept = Kept()
    force_rebase: str | None = None  # the reason
    strip_thinking: bool = False
    state_was_lost: bool = False  # its thinking was refused as sent, so keepwarm may have begun the conversation
    now: float = 0  # Unix time
    app: int = 0  # a keyed hash of the application's name, or else of its head
    outlook: Outlook = Outlook()
    deferral: Deferral | None = None  # `request` has already been rewritten by it
    sent_forms: tuple[int, ...] = ()  # see `Trace.sent_forms`
    lines_added: int = 0
    announcement: str = ""  # of the tag for system text; `request` already has it
    refresh_cap_usd: float = 0  # what keep-alive could spend on a pause after this request
    tail_stays_short: bool = False  # It builds on a five-minute entry that is not worth rewriting for an hour.
    cache: CacheMap = NothingKnown()
    world: World = "wire"
    cuts_refused: frozenset[tuple[int, ...]] = frozenset()  # Its thinking was not made with the system prompt cut so.
    as_before: Choices | None = None
    direct: Layout | None = None  # of the request as the client sent it

    def layout_as_sent(self, stripped: frozenset[int]) -> Layout:
        """Of `request`, which earlier stages may have rewritten."""
        is_at_hand = self.direct and self.direct.request is self.request and not stripped
        return self.direct if is_at_hand and self.direct else as_sent(self.request, self.profile, stripped)

    @property
    def depth(self) -> int:
        """1 for the first request of a conversation that keepwarm sees."""
        return max(self.parent.turn.trace.depth, 1) + 1 if self.parent else 1

    @property
    def tags_text(self) -> bool:
        """System text goes in a tag in the user turn."""
        return bool(self.announcement) and self.profile.can.tagged_system_text

    @property
    def invents_results(self) -> bool:
        """An added tool is loaded by an invented result, whose turn would lack the thinking that a budget demands."""
        can = self.profile.can
        if not (self.options.workarounds and can.invented_tool_results):
            return False
        if can.system_messages and can.tool_changes_by_reference:
            return False
        return not self.request.has_thinking_budget

    def may_use(self, route: Route, avoided: frozenset[Route]) -> bool:
        can = self.profile.can
        able = {
            "tools": (can.system_messages and can.tool_changes_by_reference) or self.invents_results,
            "text": can.system_messages or self.tags_text,
            "effort": can.system_messages and can.per_message_effort,
            "turn-scoped": can.system_messages and can.turn_scoped_system and not self.tags_text,
            "markers": self.profile.platform_name != UNKNOWN_PLATFORM,
        }[route]
        return able and route not in self.rejected and route not in avoided

    def why_not(self, route: Route, avoided: frozenset[Route]) -> str:
        if route in self.rejected:
            return "the upstream rejected this route lately"
        if route in avoided:
            return "this route keeps missing the cache"
        if self.profile.platform_name == UNKNOWN_PLATFORM:
            return "the upstream is unknown; set --platform"
        if not self.profile.known:
            return "the model is unknown; describe it under [models] in keepwarm.toml"
        return "this model or platform, or a fallback model, cannot take it mid-conversation"


class Forecast(Struct, frozen=True):
    """What the cache map expects of the wire."""

    layout: Layout
    markers: list[Marker]
    view: View
    warm: Warm  # what it will read
    run: tuple[float | None, At]
    claims: dict[int, float]  # the keys and sizes of large cold prefixes, which others may be about to write too
    reads_its_parent: bool


class Plan(Struct, frozen=True):
    pieces: Pieces
    betas: tuple[str, ...]
    turn: Turn
    action: Action
    reason: str
    changes: list[Change]
    quote: str = ""  # the system line behind a rebase; kept out of `reason`, which is logged
    added: frozenset[Route] = frozenset()  # routes by which the wire differs from the client's request
    carried: frozenset[Route] = frozenset()  # routes that say something new in this request
    inserted_at: tuple[int, ...] = ()  # indexes in the wire's `messages`
    overhead_tokens: int = 0  # estimated
    forecast: Forecast | None = None
    sightings: dict[int, Entry] = {}
    first_seen: tuple[int, ...] = ()  # the keys of those that say that a prefix has come for the first time
    choices: Choices | None = None

    @property
    def body(self) -> bytes:
        return joined(self.pieces)


class Rebase(Exception):
    """The change cannot be carried. The message says why."""

    def __init__(self, reason: str, quote: str = "") -> None:
        super().__init__(reason)
        self.quote = quote
