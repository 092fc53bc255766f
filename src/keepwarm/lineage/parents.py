"""Finding a request's parent: the request whose reply it echoes.

A reply leaves strong clues (tool-use ids, signatures, compaction blocks) that no other reply can have. A reply of
text alone is known by a weak clue, the digest of its request's messages, which many conversations may share. Its
text proves nothing, since applications cache and share answers. So a parent is proven only by a strong clue under
the same owner, or by the same named user with a history that opens with the whole of the parent's.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple, Protocol

from msgspec import Struct

from keepwarm.api.codec import canonical, decode, fingerprint
from keepwarm.api.limits import LONG
from keepwarm.api.messages import Message
from keepwarm.api.request import Request
from keepwarm.api.usage import Usage
from keepwarm.rewrite.carry_text import text_in_force, withdraws_nothing
from keepwarm.rewrite.clocks import Times, ticks
from keepwarm.rewrite.state import Kinship, Trace, Turn

MAX_CANDIDATES = 16
_MAX_TURNS_SEARCHED = 32
_REPLY_ALONE = 0  # the variant for a request that shows no reply before the one that it echoes
_DISTINCTIVE_TOKENS = 20  # A shorter reply, such as "Done.", is given to many people.
_OLDER_CLAUDE_CODE_ID = re.compile(r"(user_[0-9a-f]+_account_[0-9a-f-]*)_session_")

Clue = tuple[int, int]  # the key, and a variant that tells the requests under one key apart


@dataclass(frozen=True, slots=True)
class Owner:
    """Keyed hashes: the store never sees a credential or a user id."""

    secret: bytes  # the store's, bound to one upstream
    credential: int
    user: int  # 0 without a user id
    customer: int = 0  # whom the API bills, if the request says

    @classmethod
    def of(
        cls, secret: bytes, credential: int, request: Request, user: str | None, customer: str | None = None
    ) -> "Owner":
        """A `customer`, who is billed, may be a whole firm, and so is the user only where no one person is named."""
        return cls(secret, credential, user_hash(secret, user or request.user or customer), user_hash(secret, customer))

    @property
    def name(self) -> str:
        return f"{self.credential:x}-{self.user:x}"

    def strong(self, clue: int) -> int:
        return keyed(self.secret, b"strong %d" % clue)

    def weak(self, prefix: int) -> int:
        return keyed(self.secret, b"weak %d %d" % (self.user or self.credential, prefix))

    def recent(self, reply: int) -> int:
        return keyed(self.secret, b"recent %d %d" % (self.user or self.credential, reply))

    def head(self, request: Request) -> int:
        return keyed(self.secret, b"head %d %d %d" % (self.credential, self.user, request.tools.content))

    def tool(self, name: str) -> int:
        return keyed(self.secret, b"tool %d %b" % (self.credential, name.encode()))


def keyed(secret: bytes, data: bytes) -> int:
    return int.from_bytes(blake2b(data, key=secret, digest_size=8).digest()) >> 1


def upstream_secret(secret: bytes, upstream: str) -> bytes:
    return blake2b(upstream.encode(), key=secret).digest()


def user_hash(secret: bytes, user: object) -> int:
    return keyed(secret, b"user" + _without_session(str(user))) if user else 0


def _without_session(user: str) -> bytes:
    """Claude Code puts its session id beside that of the device, and changes it on a fork.

    In any other client's id the session may be all that tells one person from another, so it stays.
    """
    try:
        fields = decode(user)
        return canonical({k: v for k, v in fields.items() if not (k == "session_id" and "device_id" in fields)})
    except (ValueError, AttributeError):
        older_form = _OLDER_CLAUDE_CODE_ID.match(user)
        return (older_form[1] if older_form else user).encode(errors="surrogateescape")


class Candidate(Struct, frozen=True):
    """A stored request."""

    id: int
    conversation: str
    credential: int
    user: int
    arm: str
    warm_at: float
    trace: Trace
    state: bytes
    offered: bytes
    reply: int | None  # None until its reply is complete
    usage: Usage | None
    finished: bool
    latest: bool  # in its conversation


class Index(Protocol):
    def with_clue(self, key: int, variant: int | None = None, /) -> list[Candidate]:
        """Up to MAX_CANDIDATES requests; with a variant, the newest."""

    def turn(self, candidate: Candidate, /) -> Turn: ...

    def continuations(self, candidate: Candidate, /) -> list[tuple[Trace, bool]]:
        """Up to MAX_CANDIDATES requests that went on from its reply, and whether each met an outage or a limit."""


class Match(Struct, frozen=True):
    candidate: Candidate
    echo: int
    trusted: bool
    kinship: Kinship  # Sharing a conversation id does not always mean sharing its state.
    bypassed: bool
    proof: int
    is_a_guess: bool  # see `Parent`


class _Likeness(NamedTuple):
    """How likely a candidate is to be the parent. Each field outranks all those after it."""

    has_the_same_owner: bool
    shares_a_strong_clue: bool
    gave_this_reply: bool
    has_the_same_head: bool
    is_a_named_users_latest: bool
    loses_nothing: bool
    has_the_same_system: bool
    has_the_same_tools: bool
    fewest_tools_withdrawn: int
    most_tools: int
    has_replied: bool
    is_latest: bool
    newest: int


def request_clues(request: Request, owner: Owner, *, proven: bool) -> list[Clue]:
    """Stored before the request is forwarded."""
    key = owner.weak(request.prefix(request.end))
    return [(key, variant) for variant in _variants(request)[: 1 if proven else None]]


def text_reply_clues(request: Request, trace: Trace, owner: Owner, reply: int) -> list[Clue]:
    """The shorter prefix is for a client that rebuilds its last block, and the newest turns for one that edits more."""
    key, variants = owner.recent(reply), {*_newest_turns(request, request.end), _REPLY_ALONE}
    return [*((owner.weak(spot.prefix), reply) for spot in trace.tail[:2]), *((key, variant) for variant in variants)]


def _newest_turns(request: Request, end: int) -> tuple[int, int]:
    """The message before a reply, and the reply before that. A window keeps the first, and a reminder the second."""
    replies = (m for m in reversed(request.messages[:end]) if m.role == "assistant")
    earlier = (next((clue for clue in m.clues if clue not in m.thinking), m.reply) for m in replies)
    return fingerprint(request.messages[end - 1].digest) if end else 0, next(earlier, _REPLY_ALONE)


def find_parent(
    request: Request, owner: Owner, index: Index, now: float, *, any_user: bool = False, expects_trims: bool = False
) -> Match | None:
    """`any_user` is for count_tokens, whose requests cannot name their user. `expects_trims` is for patient history."""
    search = _Search(request, owner, index, now, any_user, expects_trims)
    token = request.follows
    if token and (match := search.by_strong_clue(fingerprint(str(token).encode()), request.end)):
        return match
    look_alike = None  # It had the same messages but got another reply, so a strong clue further back knows better.
    is_newest = True
    for count, position in enumerate(islice(_assistant_turns(request), _MAX_TURNS_SEARCHED)):
        message = request.messages[position]
        for clue in dict.fromkeys((*message.clues[:-3:-1], *message.thinking[-1:], *message.clues[:1])):
            if match := search.by_strong_clue(clue, position):
                return match
        if look_alike:
            continue
        if match := search.by_weak_clue(position):
            if match.kinship == "conversation" or match.candidate.reply in (message.reply, None):
                return match
            look_alike = match
        elif is_newest and not message.clues and (match := search.by_newest_turns(position)):
            if count == 0:
                return match
            look_alike = match
        # A client may put a stock reply of its own, such as "Ok.", after the real one.
        is_newest &= message.tokens < _DISTINCTIVE_TOKENS and not message.clues
    if look_alike:
        return look_alike
    for position in _before_a_long_gap(request):
        if match := search.by_strong_clue(request.messages[position].thinking[-1], position):
            return match
    return None


def keeps_text(request: Request, candidate: Candidate, turn: Turn, now: float) -> bool:
    """Whether this request still says all the system text that the candidate did, apart from what time it is."""
    if turn.trace.system_form == request.system.form:
        return True
    if turn.trace.parts:  # What it said in a turn-scoped message is on the wire, but not in the text in force.
        return False
    earlier = text_in_force(turn.state, turn.state.insertions, turn.trace.compacted_at)
    times = Times(turn.trace.text_stated or candidate.warm_at, now)
    return ticks(earlier, request.system.text, times) is not None or withdraws_nothing(
        earlier, request.system.text, times
    )


def _assistant_turns(request: Request) -> Iterator[int]:
    return (i for i in range(len(request.messages) - 1, -1, -1) if request.messages[i].role == "assistant")


def _before_a_long_gap(request: Request) -> list[int]:
    """A few of the older turns that hold thinking, at ever longer steps back, and then the first of them."""
    older = islice(_assistant_turns(request), _MAX_TURNS_SEARCHED, None)
    positions = [position for position in older if request.messages[position].thinking]
    return [positions[2**step - 1] for step in range(len(positions).bit_length())] + positions[-1:]


def _variants(request: Request) -> tuple[int, ...]:
    """What tells a request from others with the same messages, from the most exact to the least."""
    return request.tools.form ^ request.system.form, request.system.form, request.system.shape


@dataclass(slots=True)
class _Search:
    request: Request
    owner: Owner
    index: Index
    now: float
    any_user: bool
    expects_trims: bool
    _withdrawals: dict[tuple[bytes, bytes], bool] = field(default_factory=dict)
    _found_by_a_strong_clue: set[int] = field(default_factory=set)

    def by_strong_clue(self, clue: int, position: int) -> Match | None:
        key = self.owner.strong(clue)
        found = self.index.with_clue(key)
        if len(found) > 1:  # an upstream that repeats its ids
            found = self.index.with_clue(key, self._prefix_before(position))
        if not found:
            return None
        candidate = max(found, key=self._rank(None)) if len(found) > 1 else found[0]
        self._found_by_a_strong_clue.add(candidate.id)
        ours = self._same_owner(candidate) or self._same_user(candidate)
        if ours and not self.owner.user and self._continued_by_another(candidate):
            # A history that two requests go on from may be shared, and its clues with it.
            kept_all = not self._withdraws(candidate)
            return self._match(candidate, position, trusted=kept_all and len(found) == 1, same=kept_all)
        return self._match(candidate, position, trusted=ours and len(found) == 1, same=ours, proof=clue)

    def by_weak_clue(self, position: int) -> Match | None:
        request, message = self.request, self.request.messages[position]
        key = self.owner.weak(self._prefix_before(position))
        found = self.index.with_clue(key)
        if len(found) >= MAX_CANDIDATES:
            for variant in (message.reply, *_variants(request)):
                found += self.index.with_clue(key, variant)
        return self._among([c for c in {c.id: c for c in found}.values() if self._may_have_said(c, position)], position)

    def by_newest_turns(self, position: int) -> Match | None:
        """For a history that was edited further back. It is trusted no more than any other reply of text alone."""
        key = self.owner.recent(self.request.messages[position].reply)
        for variant in _newest_turns(self.request, position):
            if found := [c for c in self.index.with_clue(key, variant) if c.latest or self.owner.user]:
                return (self._by_reply_alone if variant == _REPLY_ALONE else self._among)(found, position)
        return None

    def _by_reply_alone(self, found: list[Candidate], position: int) -> Match | None:
        """A reminder has changed the message before the reply, and a window may have trimmed all before that."""
        if self.request.messages[position].tokens < _DISTINCTIVE_TOKENS:
            found = [c for c in found if (self._is_recent(c) if self.owner.user else c.trace.end == 1)]
        return self._among(found, position)

    def _among(self, found: list[Candidate], position: int) -> Match | None:
        if not found:
            return None
        message = self.request.messages[position]
        candidate = max(found, key=self._rank(message)) if len(found) > 1 else found[0]
        proof = candidate.trace.proof if self._shows(candidate.trace.proof) else 0
        ours = self._same_owner(candidate) or (self._same_user(candidate) and bool(proof))
        may_be_its_reply = candidate.reply in (message.reply, None)
        if not (ours and (proof or may_be_its_reply)):
            return self._match(candidate, position, trusted=False, same=False)
        others = [c for c in found if c.conversation != candidate.conversation and c.credential == candidate.credential]
        rivals = [other for other in others if other.state != candidate.state]
        if self.owner.user:
            in_doubt = any(rival.latest and rival.reply == message.reply for rival in rivals)
            is_proven = not in_doubt and (bool(proof) or self._is_proven_by_name(candidate, position))
            return self._match(candidate, position, trusted=is_proven, same=True, proof=proof)
        is_branch = self._continued_by_another(candidate)
        if proof and not rivals and not is_branch:
            return self._match(candidate, position, trusted=True, same=True, proof=proof)
        kept_all, is_certain = not self._withdraws(candidate), bool(proof) and not rivals
        same = kept_all and (is_certain or not is_branch)
        return self._match(candidate, position, trusted=kept_all and is_certain, same=same)

    def _is_proven_by_name(self, candidate: Candidate, position: int) -> bool:
        """One name may stand for many conversations, as a clinic's does, and they may all hold the same stock reply."""
        is_a_branch_that_withdraws = self._continued_by_another(candidate) and self._withdraws(candidate)
        if is_a_branch_that_withdraws or not self._is_recent(candidate):
            return False
        if self._opens_with(candidate):
            return True
        return self.expects_trims and self._holds_its_last_two_replies(candidate, position)

    def _is_recent(self, candidate: Candidate) -> bool:
        """Whether anything of it can still be cached."""
        return self.now - candidate.warm_at < LONG

    def _opens_with(self, candidate: Candidate) -> bool:
        """Whether the candidate's whole history is the start of this one."""
        return any(self.request.prefix(last.message + 1) == last.prefix for last in candidate.trace.tail[:1])

    def _holds_its_last_two_replies(self, candidate: Candidate, position: int) -> bool:
        """With the message between them, if that is the same too, they must be too long for stock phrases."""
        messages = self.request.messages
        replies = [message for message in messages[: position + 1] if message.role == "assistant"][-2:]
        key = self.owner.recent(messages[position].reply)
        has_the_same_question, has_the_same_earlier_reply = (
            any(other.id == candidate.id for other in self.index.with_clue(key, variant))
            for variant in _newest_turns(self.request, position)
        )
        shared = [*replies, messages[position - 1]] if has_the_same_question else replies
        is_distinctive = sum(message.tokens for message in shared) >= 2 * _DISTINCTIVE_TOKENS
        return len(replies) == 2 and has_the_same_earlier_reply and is_distinctive

    def _continued_by_another(self, candidate: Candidate) -> bool:
        """A retry is not another: the very same request, or the same messages after an outage."""
        if candidate.latest:
            return False
        request, own = self.request, self.request.prefix(self.request.end)
        for trace, failed in self.index.continuations(candidate):
            same_messages = bool(trace.tail) and own in (trace.tail[0].prefix, trace.kept.own_prefix)
            if not (same_messages and (failed or trace.has_the_head_of(request))):
                return True
        return False

    def _withdraws(self, candidate: Candidate) -> bool:
        """Whether this request lacks or replaces a tool or system text that the candidate had."""
        key = candidate.state, candidate.offered
        if key not in self._withdrawals:
            request, turn = self.request, self.index.turn(candidate)
            declared = request.declared_digests
            keeps_tools = all(tool.digest in declared for tool in turn.offered)
            self._withdrawals[key] = not (keeps_tools and keeps_text(request, candidate, turn, self.now))
        return self._withdrawals[key]

    def _may_have_said(self, candidate: Candidate, position: int) -> bool:
        message = self.request.messages[position]
        if message.thinking:
            return not candidate.finished  # else its signature would have been stored
        if position >= self.request.end:  # a prefill, unless it is the reply itself
            return candidate.reply == message.reply
        return True

    def _rank(self, message: Message | None) -> Callable[[Candidate], _Likeness]:
        request = self.request
        declared = {tool.digest for tool in request.tools.entries}

        def rank(candidate: Candidate) -> _Likeness:
            trace = candidate.trace
            same_tools = trace.tools_form == request.tools.form
            offered = declared if same_tools else {tool.digest for tool in self.index.turn(candidate).offered}
            same_system = trace.system_form == request.system.form
            return _Likeness(
                has_the_same_owner=self._same_owner(candidate),
                shares_a_strong_clue=self._shows(trace.proof),
                gave_this_reply=message is not None and candidate.reply == message.reply,
                has_the_same_head=same_tools and same_system,
                is_a_named_users_latest=bool(self.owner.user) and candidate.latest,
                loses_nothing=not self._withdraws(candidate),
                has_the_same_system=same_system,
                has_the_same_tools=same_tools,
                fewest_tools_withdrawn=-len(offered - declared),
                most_tools=len(offered),
                has_replied=candidate.finished and candidate.reply is not None,
                is_latest=candidate.latest,
                newest=candidate.id,
            )

        return rank

    def _match(self, candidate: Candidate, position: int, *, trusted: bool, same: bool, proof: int = 0) -> Match:
        bypassed = self.request.replays_thinking(start=position + 1)
        kinship: Kinship = "conversation" if same else "owner" if self._same_owner(candidate) else "stranger"
        is_a_guess = not (trusted or self._holds_its_reply(candidate, position))
        return Match(candidate, position, trusted, kinship, bypassed, proof if trusted else 0, is_a_guess)

    def _holds_its_reply(self, candidate: Candidate, position: int) -> bool:
        """Whether this history has a strong clue of the candidate's, or else all of its messages and then its reply."""
        if candidate.id in self._found_by_a_strong_clue or self._shows(candidate.trace.proof):
            return True
        return candidate.reply in (self.request.messages[position].reply, None) and self._opens_with(candidate)

    def _prefix_before(self, position: int) -> int:
        while position and self.request.messages[position - 1].role == "assistant":
            position -= 1
        return self.request.prefix(position)

    def _shows(self, proof: int) -> bool:
        return bool(proof) and any(proof in m.clues for m in reversed(self.request.messages))

    def _same_owner(self, candidate: Candidate) -> bool:
        has_the_same_name = self.any_user or self._has_the_same_name(candidate)
        return candidate.credential == self.owner.credential and has_the_same_name

    def _same_user(self, candidate: Candidate) -> bool:
        return bool(self.owner.user) and self._has_the_same_name(candidate)

    def _has_the_same_name(self, candidate: Candidate) -> bool:
        """Two customers may each have a user called "admin"."""
        customers = {candidate.trace.customer, self.owner.customer} - {0}
        return candidate.user == self.owner.user and len(customers) < 2
