"""Versions and policy for the gateway and the middleware. The toolbox judges by the same policy and decisions."""

import shlex
import time
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from keepwarm.api.codec import decode
from keepwarm.api.tools import Tool
from keepwarm.errors import SettingsError
from keepwarm.policy.enforcing import SERVER, is_stand_in
from keepwarm.policy.rules import ALLOWED, Change, Decision, Kind, Policy, Rule, Ruling, differences
from keepwarm.policy.succession import Asker
from keepwarm.settings import Settings, convert
from keepwarm.store import versions
from keepwarm.store.database import Database
from keepwarm.store.versions import Event
from keepwarm.text import printable, shorten

_CACHED = 50_000
_CACHED_APPLICATIONS = 256
_UNCHANGED: frozenset[Kind] = frozenset()


class Review(NamedTuple):
    replaced: dict[str, Tool | None]  # by the digest of a wanted definition: what to send instead, if anything
    withdrawn: frozenset[str]  # digests whose text must leave the wire
    notes: tuple[str, ...]


class Decided:
    """The decisions that hold for one application, and what may be cached until the store's epoch moves on."""

    def __init__(self, database: Database, epoch: int, app: str) -> None:
        self.epoch = epoch
        self.decisions: dict[str, Decision] = versions.decisions(database, app)
        self.withdrawn = frozenset(digest for digest, each in self.decisions.items() if each.withdraws)
        self.retired = versions.retired(database)
        self.stand_in = lru_cache(256)(partial(versions.stand_in, database))
        self.passed_a_toolbox = lru_cache(_CACHED)(partial(versions.passed_a_toolbox, database, app))
        self.recorded: set[tuple[object, ...]] = set()
        self._standings: dict[tuple[str, str], versions.Standing] = {}
        self._database = database

    def standing(self, asker: Asker, digest: str) -> versions.Standing | None:
        found = self._standings.get((asker.owner, digest))
        if (found is None or _is_old(found)) and (found := versions.standing(self._database, asker, digest)):
            if len(self._standings) >= _CACHED:
                self._standings.clear()
            self._standings[asker.owner, digest] = found
        return found


class Governor:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.database = database
        self.policy = read_policy(settings.policy)
        self.enforcing = self.policy.enforcing
        self._bans = lru_cache(_CACHED)(partial(self.policy.bans, by="client"))
        self._decided: dict[str, Decided] = {}

    def decided(self, app: str = "") -> Decided:
        """One small read, so that a decision made in another process applies to the next request."""
        epoch, decided = versions.epoch(self.database), self._decided.get(app)
        if decided is None or decided.epoch != epoch:
            if len(self._decided) >= _CACHED_APPLICATIONS:
                self._decided.clear()
            decided = self._decided[app] = Decided(self.database, epoch, app)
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
        proven: bool = True,
    ) -> Review:
        """Judge what a request declares, in its order, against what was in force at its parent.

        `inline` has the digests that come from the client's own tool_addition blocks. Those are changes even in the
        first request that keepwarm sees. If the parent is not `proven`, it may be another person's, so none of its
        definitions is recorded as a predecessor.
        """
        decided = self.decided(app)
        if before and any(tool.deferred for tool in before.values()):
            before = {name: tool for name, tool in before.items() if not is_stand_in(tool)}
        withdrawn = decided.withdrawn
        if decided.retired:
            withdrawn |= decided.retired.difference(tool.digest for tool in wanted)
        if before is None or not self._unchanged(wanted, before, decided):
            request = _Request(self.policy, decided, Asker(owner, app, conversation), before, inline)
            replaced = request.judge(wanted)
            events = request.events if proven else [event._replace(replaces="") for event in request.events]
            return Review(replaced, withdrawn, self._record(events, decided) if record else ())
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
            return event.asker, event.tool.digest, event.action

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
        asker: Asker,
        before: Mapping[str, Tool] | None,
        inline: Collection[str],
    ) -> None:
        self.events: list[Event] = []
        self._policy, self._decided = policy, decided
        self._asker, self._inline = asker, inline
        self._starting = before is None
        self._in_force = dict(before or {})

    def judge(self, wanted: Sequence[Tool]) -> dict[str, Tool | None]:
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
        standing = self._decided.standing(self._asker, tool.digest)
        return bool(standing and standing.allowed) and self._ruling(tool, _UNCHANGED).action == "allow"

    def _settle(self, tool: Tool) -> Tool | None:
        old = self._in_force.get(tool.name)
        kinds = self._kinds(tool, old)
        ruling = self._ruling(tool, kinds)
        if kinds or ruling.action != "allow":
            self._log(tool, kinds, ruling, old)
        if ruling.action == "allow":
            return tool
        decision = self._decided.decisions.get(tool.digest)
        earlier = None
        if tool.digest in self._decided.withdrawn or (old is None and "add" not in kinds):
            earlier = self._decided.stand_in(self._asker, tool)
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
        is_new = not self._starting or tool.digest in self._inline
        if is_new and tool.kind != SERVER:
            return frozenset(["add"])
        # Starting afresh does not get a refused change through.
        standing = self._decided.standing(self._asker, tool.digest)
        # The ledger does not keep a server without a toolset, so it is new only if its owner has never had it.
        if is_new and not (standing and standing.allowed):
            return frozenset(["add"])
        return frozenset(["declare", *(standing.kinds if standing and not standing.allowed else ())])

    def _ruling(self, tool: Tool, kinds: frozenset[Kind]) -> Ruling:
        ruling = self._policy.judge(Change(tool.name, kinds, "client"), self._decided.decisions.get(tool.digest))
        # What a Toolbox sends was judged on entering the box, and the box must know which version the model has.
        if ruling.action != "allow" and kinds and self._decided.passed_a_toolbox(tool.digest):
            return self._ruling(tool, _UNCHANGED)
        return ruling

    def _log(self, tool: Tool, kinds: Collection[str], ruling: Ruling, old: Tool | None = None) -> None:
        routine = "declare" in kinds
        if routine and ruling.action == "allow":
            standing = self._decided.standing(self._asker, tool.digest)
            if standing and standing.allowed and not standing.refusal and not _is_old(standing):
                return
        reason = ruling.reason or ("it left the request" if "remove" in kinds else "the request declared it")
        replaces = old.digest if old and old.digest != tool.digest else ""
        self.events.append(Event(tool, self._asker, kinds, ruling.action, "client", reason, routine, replaces))


def read_policy(table: dict[str, Any]) -> Policy:
    rules = table.get("rules")
    for position, rule in enumerate(rules if isinstance(rules, list) else [], start=1):
        if isinstance(rule, dict):
            if "remove" in str(rule.get("change")):
                raise SettingsError(f"Rule {position} of [policy] names `remove`, but removals always pass. Delete it.")
            convert(rule, Rule, f"rule {position} of [policy]")
    return convert(table, Policy, "[policy]")


def describe(database: Database, event: Event, *, with_store: bool = False) -> str:
    """One line on a refused change, with the command that releases it. A client is not told where the store is."""
    name = shorten(printable(event.tool.name), 300)
    version = versions.number(database, event.tool.name, event.tool.digest)
    what = f"{name} v{version}" + (f" ({', '.join(sorted(event.kinds))})" if event.kinds else "")
    if event.action == "deny":
        return f"{what} is denied: {printable(event.reason)}."
    command = approval_command(database if with_store else None, name, version)
    return f"{what} is held: {printable(event.reason)}. To allow it: {command}"


def approval_command(database: Database | None, name: str, version: int | None) -> str:
    """With a `database`, the command names that store, and so works from any folder."""
    state = ["--state", database.name] if database else []
    target = [name, str(version)]
    words = [*state, "--", *target] if name.startswith("-") else [*target, *state]
    return shlex.join(["keepwarm", "tools", "approve", *words])


def _is_old(standing: versions.Standing) -> bool:
    return time.time() - standing.seen > versions.RENEW_SECONDS
