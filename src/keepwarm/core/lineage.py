"""Finding a request's parent: the request whose reply it echoes.

A reply leaves strong marks (tool-use ids, signatures, compaction blocks) that no other reply can have. A reply of
text alone is known by a weak mark, the digest of its request's messages, which many conversations may share.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from itertools import islice
from typing import Protocol

from msgspec import DecodeError, Struct

from keepwarm.core.codec import canonical, decode, fingerprint
from keepwarm.core.messages import Message
from keepwarm.core.request import Request
from keepwarm.core.state import Trace, Turn
from keepwarm.core.usage import Usage

MAX_CANDIDATES = 16
_MAX_TURNS_SEARCHED = 32

Mark = tuple[int, int]  # the key, and a variant that tells the requests under one key apart


@dataclass(frozen=True, slots=True)
class Owner:
    """Keyed hashes: the store never sees a credential or a user id."""

    secret: bytes  # the store's, bound to one upstream
    credential: int
    user: int  # 0 without a user id

    @classmethod
    def of(cls, secret: bytes, credential: int, request: Request) -> "Owner":
        user = request.option("metadata", "user_id")
        return cls(secret, credential, keyed(secret, b"user" + _without_session(str(user))) if user else 0)

    @property
    def name(self) -> str:
        return f"{self.credential:x}-{self.user:x}"

    def strong(self, mark: int) -> int:
        return keyed(self.secret, b"strong %d" % mark)

    def weak(self, prefix: int) -> int:
        return keyed(self.secret, b"weak %d %d" % (self.user or self.credential, prefix))

    def head(self, request: Request) -> int:
        return keyed(self.secret, b"head %d %d %d" % (self.credential, self.user, request.tools.content))


def keyed(secret: bytes, data: bytes) -> int:
    return int.from_bytes(blake2b(data, key=secret, digest_size=8).digest()) >> 1


def _without_session(user: str) -> bytes:
    """Claude Code puts its session id in the user id, and changes it on a fork."""
    try:
        return canonical({key: value for key, value in decode(user).items() if key != "session_id"})
    except (DecodeError, AttributeError):
        return user.partition("_session_")[0].encode() if "_account_" in user else user.encode()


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
    def marked(self, key: int, variant: int | None = None, /) -> list[Candidate]:
        """Up to MAX_CANDIDATES requests; with a variant, the newest."""

    def turn(self, candidate: Candidate, /) -> Turn: ...


class Match(Struct, frozen=True):
    candidate: Candidate
    echo: int
    trusted: bool
    same_conversation: bool  # enough to share a conversation id, though perhaps not to share its state
    bypassed: bool
    proof: int


def request_marks(request: Request, owner: Owner, *, proven: bool) -> list[Mark]:
    """Stored before the request is forwarded."""
    key = owner.weak(request.prefix(request.end))
    return [(key, _declared(request))] if proven else [(key, _declared(request)), (key, request.system.form)]


def text_reply_marks(trace: Trace, owner: Owner, reply: int) -> list[Mark]:
    """The shorter prefix finds the parent of a client that rebuilds its last block on every turn."""
    return [(owner.weak(spot.prefix), reply) for spot in trace.tail[:2]]


def find_parent(request: Request, owner: Owner, index: Index, *, any_user: bool = False) -> Match | None:
    """`any_user` is for count_tokens, whose requests cannot name their user."""
    search = _Search(request, owner, index, any_user)
    token = request.repeat_token or request.option("thread", "previous_message_id")
    if token and (match := search.by_strong_mark(fingerprint(str(token).encode()), request.end)):
        return match
    for position in islice(_assistant_turns(request), _MAX_TURNS_SEARCHED):
        message = request.messages[position]
        for mark in dict.fromkeys((*message.marks[:-3:-1], *message.thinking[-1:], *message.marks[:1])):
            if match := search.by_strong_mark(mark, position):
                return match
        if match := search.by_weak_mark(position):
            return match
    return None


def _assistant_turns(request: Request) -> Iterator[int]:
    return (i for i in range(len(request.messages) - 1, -1, -1) if request.messages[i].role == "assistant")


def _declared(request: Request) -> int:
    return request.tools.form ^ request.system.form


@dataclass(slots=True)
class _Search:
    request: Request
    owner: Owner
    index: Index
    any_user: bool

    def by_strong_mark(self, mark: int, position: int) -> Match | None:
        key = self.owner.strong(mark)
        found = self.index.marked(key)
        if len(found) > 1:  # an upstream that repeats its ids
            found = self.index.marked(key, self._prefix_before(position))
        if not found:
            return None
        candidate = max(found, key=self._rank(None)) if len(found) > 1 else found[0]
        ours = self._same_owner(candidate) or self._same_user(candidate)
        return self._match(candidate, position, ours and len(found) == 1, ours, mark)

    def by_weak_mark(self, position: int) -> Match | None:
        request, message = self.request, self.request.messages[position]
        key = self.owner.weak(self._prefix_before(position))
        found = self.index.marked(key)
        if len(found) >= MAX_CANDIDATES:
            for variant in (message.reply, _declared(request), request.system.form):
                found += self.index.marked(key, variant)
        found = [c for c in {c.id: c for c in found}.values() if self._may_have_said(c, position)]
        if not found:
            return None
        candidate = max(found, key=self._rank(message)) if len(found) > 1 else found[0]
        echoed = candidate.reply == message.reply
        proof = candidate.trace.proof if self._shows(candidate.trace.proof) else 0
        ours = self._same_owner(candidate) or (self._same_user(candidate) and bool(proof))
        rivals = {c.conversation for c in found if c.reply == message.reply and c.state != candidate.state}
        if not proof and echoed and message.long_reply and rivals <= {candidate.conversation}:
            proof = message.reply
        same_conversation = ours and (bool(proof) or echoed or candidate.reply is None)
        return self._match(candidate, position, ours and bool(proof), same_conversation, proof)

    def _may_have_said(self, candidate: Candidate, position: int) -> bool:
        message = self.request.messages[position]
        if message.thinking:
            return not candidate.finished  # else its signature would have been stored
        if position >= self.request.end:  # a prefill, unless it is the reply itself
            return candidate.reply == message.reply
        return True

    def _rank(self, message: Message | None) -> Callable[[Candidate], tuple[int, ...]]:
        request = self.request
        declared = {tool.digest for tool in request.tools.entries}

        def rank(candidate: Candidate) -> tuple[int, ...]:
            trace = candidate.trace
            same_tools = trace.tools_form == request.tools.form
            offered = declared if same_tools else {tool.digest for tool in self.index.turn(candidate).offered}
            return (
                self._same_owner(candidate),
                self._shows(trace.proof),
                message is not None and candidate.reply == message.reply,
                trace.system_form == request.system.form,
                same_tools,
                -len(offered - declared),
                len(offered),
                candidate.finished and candidate.reply is not None,
                candidate.latest,
                candidate.id,
            )

        return rank

    def _match(self, candidate: Candidate, position: int, trusted: bool, same: bool, proof: int) -> Match:
        bypassed = self.request.replays_thinking(start=position + 1)
        return Match(candidate, position, trusted, same, bypassed, proof if trusted else 0)

    def _prefix_before(self, position: int) -> int:
        while position and self.request.messages[position - 1].role == "assistant":
            position -= 1
        return self.request.prefix(position)

    def _shows(self, proof: int) -> bool:
        return bool(proof) and any(proof in m.marks or proof == m.reply for m in reversed(self.request.messages))

    def _same_owner(self, candidate: Candidate) -> bool:
        return candidate.credential == self.owner.credential and (self.any_user or candidate.user == self.owner.user)

    def _same_user(self, candidate: Candidate) -> bool:
        return bool(self.owner.user) and candidate.user == self.owner.user
