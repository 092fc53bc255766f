"""What goes into the planner, and what comes out."""

from typing import Literal

from msgspec import Struct

from keepwarm.api.codec import Pieces, joined
from keepwarm.api.profiles import UNKNOWN_PLATFORM, Profile
from keepwarm.api.request import Request
from keepwarm.api.tools import Tool
from keepwarm.rewrite.declared_parts import Pattern
from keepwarm.rewrite.deferral_state import Deferral
from keepwarm.rewrite.reasons import Reason, Why
from keepwarm.rewrite.state import Change, Kept, Parent, Route, Spelling, Turn
from keepwarm.rewrite.voice import Voice

Action = Literal["new", "unchanged", "marked", "carried", "rebased", "passed"]


class Options(Struct, frozen=True):
    instructions: Literal["safe", "supersede", "off"] = "safe"
    volatile: tuple[Pattern, ...] = ()
    ttl: Literal["auto", "5m", "1h"] = "auto"
    stale_thinking: Literal["error", "strip"] = "error"
    markers: Literal["auto", "keep", "off"] = "auto"
    workarounds: bool = False
    reversible: bool = True


class Preface(Struct, frozen=True):
    """What features have already put into a request. The planner takes it as the client's own, and remembers it."""

    sent_forms: tuple[int, ...] = ()  # of the client's tools and system prompt; empty if nothing was put in
    lines_added: int = 0  # at the start of the system prompt
    announcement: str = ""  # of the tag for system text
    deferral: Deferral | None = None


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
    governed: bool = False  # a policy or patient history changed the request before the planner saw it
    spelling: Spelling = Spelling()
    kept: Kept = Kept()
    force_rebase: Reason | None = None
    strip_thinking: bool = False
    state_was_lost: bool = False  # its thinking was refused as sent, so keepwarm may have begun the conversation
    is_stateless: bool = False  # The store is down, so no later request could repeat a signed change.
    now: float = 0  # Unix time
    app: int = 0  # a keyed hash of the application's name, or else of its head
    preface: Preface = Preface()
    voice: Voice = Voice()
    conversation: str = ""
    customer: int = 0  # see `Owner`
    leaves_thinking_behind: bool = False  # Its application has been seen not to send thinking back.

    @property
    def thinking_is_at_stake(self) -> bool:
        """Whether thinking that is signed over this wire may come back to a model that checks it."""
        return self.profile.model.binds_thinking and not self.leaves_thinking_behind

    @property
    def may_sign(self) -> bool:
        """Whether keepwarm may change what thinking is signed over, though the client has changed nothing."""
        return not (self.is_stateless or (self.thinking_is_at_stake and self.options.reversible))

    def replays_bound_thinking(self, stripped: frozenset[int]) -> bool:
        checks_thinking = self.profile.model.binds_thinking and not self.strip_thinking
        return checks_thinking and self.request.replays_thinking(stripped)

    @property
    def may_place_markers(self) -> bool:
        return self.options.markers != "off" and self.may_use("markers", frozenset())

    @property
    def may_run_server_tools(self) -> bool:
        """keepwarm's own searches for deferred tools do not count."""
        return not self.preface.deferral and any(tool.runs_on_the_server for tool in self.request.tools.built_in)

    @property
    def depth(self) -> int:
        """1 for the first request of a conversation that keepwarm sees."""
        return max(self.parent.turn.trace.depth, 1) + 1 if self.parent else 1

    def may_use(self, route: Route, avoided: frozenset[Route]) -> bool:
        can = self.profile.can
        is_surely_claude = self.profile.known or self.profile.platform.marks_unknown_models
        able = {
            "tools": (can.system_messages and can.tool_changes_by_reference) or self.voice.only_adds_tools,
            "text": can.system_messages or self.voice.has_its_own_text,
            "effort": can.system_messages and can.per_message_effort,
            "turn-scoped": can.system_messages and can.turn_scoped_system and not self.voice.has_its_own_text,
            "markers": self.profile.platform_name != UNKNOWN_PLATFORM and is_surely_claude,
        }[route]
        return able and route not in self.rejected and route not in avoided

    def why_not(self, route: Route, avoided: frozenset[Route]) -> Why:
        if route in self.rejected:
            return Why.rejected_lately
        if route in avoided:
            return Why.keeps_missing
        if self.profile.platform_name == UNKNOWN_PLATFORM:
            return Why.unknown_platform
        if not self.profile.known:
            return Why.unknown_model
        return Why.unsupported


class Plan(Struct, frozen=True):
    pieces: Pieces
    betas: tuple[str, ...]
    turn: Turn
    action: Action
    reason: Reason
    changes: list[Change]
    quote: str = ""  # the system line behind a rebase; kept out of `reason`, which is logged
    added: frozenset[Route] = frozenset()  # routes by which the wire differs from the client's request
    carried: frozenset[Route] = frozenset()  # routes that say something new in this request
    inserted_at: tuple[int, ...] = ()  # indexes in the wire's `messages`
    overhead_tokens: int = 0  # estimated

    @property
    def body(self) -> bytes:
        return joined(self.pieces)


class Rebase(Exception):
    """The change cannot be carried."""

    def __init__(self, reason: Reason, quote: str = "") -> None:
        super().__init__(reason)
        self.reason, self.quote = reason, quote
