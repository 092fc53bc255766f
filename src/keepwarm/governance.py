"""Versions and policy for the gateway and the middleware. The toolbox judges by the same policy and decisions."""

import shlex
import time
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from keepwarm.core.codec import decode
from keepwarm.core.policy import ALLOWED, Change, Decision, Kind, Policy, Rule, Ruling, differences
from keepwarm.core.text import printable, shorten
from keepwarm.core.tools import PLACEHOLDER, Tool, tombstone
from keepwarm.errors import SettingsError
from keepwarm.settings import Settings, convert
from keepwarm.store import versions
from keepwarm.store.database import Database
from keepwarm.store.versions import Event

_CACHED = 50_000
_UNCHANGED: frozenset[Kind] = frozenset()


class Review(NamedTuple):
    replaced: dict[str, Tool | None]  # by the digest of a wanted definition: what to send instead, if anything
    withdrawn: frozenset[str]  # digests whose text must leave the wire
    notes: tuple[str, ...]


class Decided:
    """The operators' decisions, and what may be cached until the store's epoch moves on."""

    def __init__(self, database: Database, epoch: int) -> None:
        self.epoch = epoch
        self.decisions: dict[str, Decision] = versions.decisions(database)
        self.withdrawn = frozenset(digest for digest, each in self.decisions.items() if each.withdraws)
        self.retired = versions.retired(database)
        self.stand_in = lru_cache(256)(partial(versions.stand_in, database))
        self.passed_a_toolbox = lru_cache(_CACHED)(partial(versions.passed_a_toolbox, database))
        self.recorded: set[tuple[object, ...]] = set()
        self._standings: dict[tuple[str, str], versions.Standing] = {}
        self._database = database

    def standing(self, owner: str, digest: str) -> versions.Standing | None:
        found = self._standings.get((owner, digest))
        if (found is None or _is_old(found)) and (found := versions.standing(self._database, owner, digest)):
            if len(self._standings) >= _CACHED:
                self._standings.clear()
            self._standings[owner, digest] = found
        return found


class Governor:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.database = database
        self.policy = read_policy(settings.policy)
        self.enforcing = self.policy.enforcing
        self._bans = lru_cache(_CACHED)(partial(self.policy.bans, by="client"))
        self._decided: Decided | None = None

    def decided(self) -> Decided:
        """One small read, so that a decision made in another process applies to the next request."""
        epoch, decided = versions.epoch(self.database), self._decided
        if decided is None or decided.epoch != epoch:
            decided = self._decided = Decided(self.database, epoch)
        return decided

    def review(
        self,
        wanted: Sequence[Tool],
        *,
        before: Mapping[str, Tool] | None,
        owner: str,
        conversation: str,
        record: bool,
        inline: Collection[str] = (),
        app: str = "",
    ) -> Review:
        """Judge what a request declares, in its order, against what was in force at its parent.

        `inline` has the digests that come from the client's own tool_addition blocks. Those are changes even in the
        first request that keepwarm sees.
        """
        decided = self.decided()
        withdrawn = decided.withdrawn
        if decided.retired:
            withdrawn |= decided.retired.difference(tool.digest for tool in wanted)
        if before is None or not self._unchanged(wanted, before, decided):
            request = _Request(self.policy, decided, owner, conversation, before, inline)
            replaced = request.judge(wanted)
            return Review(replaced, withdrawn, self._record(request.events, decided) if record else ())
        return Review({}, withdrawn, ())

    def _unchanged(self, wanted: Sequence[Tool], before: Mapping[str, Tool], decided: Decided) -> bool:
        digests = {tool.digest for tool in wanted}
        return (
            digests == {tool.digest for tool in before.values()}
            and len(digests) == len(wanted)
            and digests.isdisjoint(decided.withdrawn)
            and not (self.enforcing and any(map(self._bans, before)))
        )

    def _record(self, events: list[Event], decided: Decided) -> tuple[str, ...]:
        # A refusal comes up again in every request, until the client or an operator gives way.
        def key(event: Event) -> tuple[object, ...]:
            return event.conversation, event.owner, event.tool.digest, event.action

        news = [event for event in events if event.action == "allow" or key(event) not in decided.recorded]
        if not news:
            return ()
        versions.record(self.database, news)
        refusals = [event for event in news if event.action != "allow"]
        if len(decided.recorded) >= _CACHED:
            decided.recorded.clear()
        decided.recorded.update(map(key, refusals))
        return tuple(describe(self.database, event) for event in refusals)


class _Request:
    """The judging of one request in which something changed."""

    def __init__(
        self,
        policy: Policy,
        decided: Decided,
        owner: str,
        conversation: str,
        before: Mapping[str, Tool] | None,
        inline: Collection[str],
    ) -> None:
        self.events: list[Event] = []
        self._policy, self._decided = policy, decided
        self._owner, self._conversation, self._inline = owner, conversation, inline
        self._starting = before is None
        self._in_force = {name: tool for name, tool in (before or {}).items() if not _is_inert(tool)}

    def judge(self, wanted: Sequence[Tool]) -> dict[str, Tool | None]:
        wanted = [tool for tool in wanted if not _is_inert(tool)]
        last = {tool.name: tool.digest for tool in wanted}
        for name in sorted(self._in_force.keys() - last.keys()):
            self._log(self._in_force[name], ["remove"], ALLOWED)
        replaced: dict[str, Tool | None] = {}
        enforcing = self._policy.enforcing
        for tool in wanted:
            old = self._in_force.get(tool.name)
            if old and old.digest == tool.digest and not (enforcing or tool.digest in self._decided.withdrawn):
                continue
            if last[tool.name] != tool.digest and not self._starting and self._is_history(tool):
                continue
            sent = self._settle(tool)
            if sent is not None:
                self._in_force[tool.name] = sent
            if sent is None or sent.digest != tool.digest:
                replaced[tool.digest] = sent and sent.with_deferral(tool.deferred)
        return replaced

    def _is_history(self, tool: Tool) -> bool:
        """A definition that the client itself replaces further on, and that passed when it was the latest."""
        standing = self._decided.standing(self._owner, tool.digest)
        return bool(standing and standing.allowed) and self._ruling(tool, _UNCHANGED).action == "allow"

    def _settle(self, tool: Tool) -> Tool | None:
        old = self._in_force.get(tool.name)
        kinds = self._kinds(tool, old)
        ruling = self._ruling(tool, kinds)
        if kinds or ruling.action != "allow":
            self._log(tool, kinds, ruling)
        if ruling.action == "allow":
            return tool
        decision = self._decided.decisions.get(tool.digest)
        earlier = None
        if tool.digest in self._decided.withdrawn or (old is None and "add" not in kinds):
            earlier = self._decided.stand_in(self._owner, tool.digest)
        for other in (earlier, old) if decision and decision.verdict == "rolled back" else (old, earlier):
            if other and self._ruling(other, other_kinds := self._kinds(other, old)).action == "allow":
                if other_kinds and not self._starting:
                    self._log(other, other_kinds, Ruling("allow", "it stands in for a withdrawn version"))
                return other
        return None

    def _kinds(self, tool: Tool, old: Tool | None) -> frozenset[Kind]:
        if old is not None:
            return (
                _UNCHANGED
                if old.digest == tool.digest
                else differences(decode(old.definition), decode(tool.definition))
            )
        if not self._starting or tool.digest in self._inline:
            return frozenset(["add"])
        # Starting afresh does not get a refused change through.
        standing = self._decided.standing(self._owner, tool.digest)
        return frozenset(["declare", *(standing.kinds if standing and not standing.allowed else ())])

    def _ruling(self, tool: Tool, kinds: frozenset[Kind]) -> Ruling:
        ruling = self._policy.judge(Change(tool.name, kinds, "client"), self._decided.decisions.get(tool.digest))
        # What a Toolbox sends was judged on entering the box, and the box must know which version the model has.
        if ruling.action != "allow" and kinds and self._decided.passed_a_toolbox(tool.digest):
            return self._ruling(tool, _UNCHANGED)
        return ruling

    def _log(self, tool: Tool, kinds: Collection[str], ruling: Ruling) -> None:
        routine = "declare" in kinds
        if routine and ruling.action == "allow":
            standing = self._decided.standing(self._owner, tool.digest)
            if standing and standing.allowed and not standing.refusal and not _is_old(standing):
                return
        reason = ruling.reason or ("it left the request" if "remove" in kinds else "the request declared it")
        self.events.append(
            Event(tool, self._owner, kinds, ruling.action, "client", reason, self._conversation, routine)
        )


def read_policy(table: dict[str, Any]) -> Policy:
    rules = table.get("rules")
    for position, rule in enumerate(rules if isinstance(rules, list) else [], start=1):
        if isinstance(rule, dict):
            if "remove" in str(rule.get("change")):
                raise SettingsError(f"Rule {position} of [policy] names `remove`, but removals always pass. Delete it.")
            convert(rule, Rule, f"rule {position} of [policy]")
    return convert(table, Policy, "[policy]")


def describe(database: Database, event: Event) -> str:
    """One line on a refused change, with the command that releases it if it is held."""
    name = shorten(printable(event.tool.name), 300)
    version = versions.number(database, event.tool.name, event.tool.digest)
    what = f"{name} v{version}" + (f" ({', '.join(sorted(event.kinds))})" if event.kinds else "")
    if event.action == "deny":
        return f"{what} is denied: {printable(event.reason)}."
    target = f"{'-- ' if name.startswith('-') else ''}{shlex.quote(name)} {version}"
    return f"{what} is held: {printable(event.reason)}. To allow it: keepwarm tools approve {target}"


def _is_old(standing: versions.Standing) -> bool:
    return time.time() - standing.seen > versions.RENEW_SECONDS


def _is_inert(tool: Tool) -> bool:
    """keepwarm's own stand-ins, which a Toolbox declares and which nothing can call to any effect."""
    return tool.deferred and tool.digest == _inert_digest(tool.name)


@lru_cache(_CACHED)
def _inert_digest(name: str) -> str:
    return (PLACEHOLDER if name == PLACEHOLDER.name else tombstone(name)).digest
