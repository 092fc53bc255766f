"""Judging the tools of each request that passes the gateway or the middleware, and logging what changed."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any, NamedTuple

from keepwarm.api.memo import Memo
from keepwarm.api.tools import Tool
from keepwarm.errors import SettingsError
from keepwarm.policy import webhook
from keepwarm.policy.enforcing import SERVER, is_stand_in
from keepwarm.policy.resolver import MOST_CACHED, Resolver
from keepwarm.policy.rules import ALLOWED, Policy, ProposedChange, Rule, Ruling, differences
from keepwarm.settings import Settings, convert
from keepwarm.store import versions
from keepwarm.store.base import Database
from keepwarm.store.versions import VersionEvent
from keepwarm.store.versions.owners import Asker
from keepwarm.store.versions.terms import Kind
from keepwarm.text import printable, shorten

_CACHED_APPLICATIONS = 512
_UNCHANGED: frozenset[Kind] = frozenset()


class Review(NamedTuple):
    replaced: dict[str, Tool | None]  # by the digest of a wanted definition: what to send instead, if anything
    withdrawn: frozenset[str]  # digests whose text must leave the wire
    notes: tuple[str, ...]


class Governor:
    def __init__(self, database: Database, settings: Settings) -> None:
        self.database = database
        self._settings = settings
        self.policy = read_policy(settings.policy)
        self.enforcing = self.policy.enforcing
        self._bans = lru_cache(MOST_CACHED)(partial(self.policy.bans, by="client"))
        self._resolvers = Memo[Resolver](_CACHED_APPLICATIONS)

    def resolver(self, app: str = "") -> Resolver:
        """One small read, so that a decision made in another process applies to the next request."""
        epoch, resolver = versions.epoch(self.database), self._resolvers.get(app)
        if resolver is None or resolver.epoch != epoch:
            resolver = self._resolvers.put(app, Resolver(self.database, self.policy, epoch, app), 1)
        return resolver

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
        record_refusals: bool = False,
    ) -> Review:
        """Judge what a request declares, in its order, against what was in force at its parent.

        `inline` has the digests that come from the client's own tool_addition blocks. Those are changes even in the
        first request that keepwarm sees. If the parent is not `proven`, it may be another person's, so none of its
        definitions is recorded as a predecessor. A batch item belongs to no stored conversation, so it sets only
        `record_refusals`.
        """
        resolver = self.resolver(app)
        if before and any(map(attrgetter("deferred"), before.values())):
            before = {name: tool for name, tool in before.items() if not is_stand_in(tool)}
        withdrawn = resolver.withdrawn
        if resolver.retired:
            withdrawn |= resolver.retired.difference(tool.digest for tool in wanted)
        if before is not None and self._unchanged(wanted, before, resolver):
            return Review({}, withdrawn, ())
        asker = Asker(owner, app, conversation)
        judging = _Judging(resolver, asker, before, inline)
        replaced = judging.judge(wanted)
        events = judging.events if proven else [event._replace(replaces="") for event in judging.events]
        if not record:
            events = [event for event in events if record_refusals and event.action != "allow"]
        elif declared := [event.tool.digest for event in events if _is_plain_declaration(event)]:
            left = resolver.declare(asker, declared)
            events = [event for event in events if event.tool.digest in left or not _is_plain_declaration(event)]
        return Review(replaced, withdrawn, self._record_news(events, resolver))

    def record(self, events: Sequence[VersionEvent]) -> None:
        """The store says which holds are new, so of all the processes that meet one, only the first announces it."""
        for hold in versions.record(self.database, events):
            if self._settings.webhook:
                webhook.announce(self._settings, hold, versions.number(self.database, hold.tool.name, hold.tool.digest))

    def _unchanged(self, wanted: Sequence[Tool], before: Mapping[str, Tool], resolver: Resolver) -> bool:
        is_barred = bool(resolver.withdrawn) and any(tool.digest in resolver.withdrawn for tool in wanted)
        if is_barred or len(wanted) != len(before) or (self.enforcing and any(map(self._bans, before))):
            return False
        is_same_list = [*wanted] == [*before.values()]  # Quick, since the reader gives the very same objects again.
        return is_same_list or {tool.digest for tool in wanted} == {tool.digest for tool in before.values()}

    def _record_news(self, events: list[VersionEvent], resolver: Resolver) -> tuple[str, ...]:
        # A refusal comes up again in every request, until the client or an operator gives way.
        def key(event: VersionEvent) -> tuple[object, ...]:
            return event.asker, event.tool.digest, event.action

        news = [event for event in events if event.action == "allow" or not resolver.recorded.get(key(event))]
        if not news:
            return ()
        self.record(news)
        refusals = [event for event in news if event.action != "allow"]
        for event in refusals:
            resolver.recorded.put(key(event), True, 1)
        return tuple(describe(self.database, event) for event in refusals)


def _is_plain_declaration(event: VersionEvent) -> bool:
    return event.routine and event.action == "allow"


class _Judging:
    """The judging of one request in which something changed."""

    def __init__(
        self, resolver: Resolver, asker: Asker, before: Mapping[str, Tool] | None, inline: Collection[str]
    ) -> None:
        self.events: list[VersionEvent] = []
        self._resolver, self._asker, self._inline = resolver, asker, inline
        self._starting = before is None
        self._in_force = dict(before or {})

    def judge(self, wanted: Sequence[Tool]) -> dict[str, Tool | None]:
        if self._starting:
            self._resolver.look_up([tool.digest for tool in wanted])
        last = {tool.name: tool.digest for tool in wanted}
        for name in sorted(self._in_force.keys() - last.keys()):
            self._log(self._in_force[name], ["remove"], ALLOWED)
        replaced: dict[str, Tool | None] = {}
        enforcing = self._resolver.policy.enforcing
        for tool in wanted:
            old = self._in_force.get(tool.name)
            is_in_force = old is not None and old.digest == tool.digest
            if is_in_force and not enforcing and tool.digest not in self._resolver.withdrawn:
                continue
            is_replaced_further_on = last[tool.name] != tool.digest
            if is_replaced_further_on and not self._starting and self._still_passes(tool):
                continue
            sent = self._settle(tool)
            if sent is not None:
                self._in_force[tool.name] = sent
            if sent is None or sent.digest != tool.digest:
                replaced[tool.digest] = sent and sent.with_deferral(tool.deferred)
        return replaced

    def _still_passes(self, tool: Tool) -> bool:
        """Whether it passed when it was the latest, and nothing has banned or withdrawn it since."""
        return self._resolver.has_passed(self._asker, tool.digest) and self._ruling(tool, _UNCHANGED).action == "allow"

    def _settle(self, tool: Tool) -> Tool | None:
        """The definition to send for this one, if any."""
        old = self._in_force.get(tool.name)
        kinds = self._kinds(tool, old)
        ruling = self._ruling(tool, kinds)
        if kinds or ruling.action != "allow":
            self._log(tool, kinds, ruling, old)
        if ruling.action == "allow":
            return tool
        for other in self._resolver.fallbacks(self._asker, tool, kinds, old):
            other_kinds = self._kinds(other, old)
            if self._ruling(other, other_kinds).action == "allow":
                if other_kinds and not self._starting:
                    self._log(other, other_kinds, Ruling("allow", "it stands in for a withdrawn version"))
                return other
        return None

    def _kinds(self, tool: Tool, old: Tool | None) -> frozenset[Kind]:
        if old is not None:
            return differences(old, tool)
        is_new = not self._starting or tool.digest in self._inline
        # The ledger does not keep a server without a toolset, so it is new only if its owner has never had it.
        if is_new and not (tool.kind == SERVER and self._resolver.has_passed(self._asker, tool.digest)):
            return frozenset(["add"])
        return self._resolver.refused_kinds(self._asker, tool.digest).union(["declare"])

    def _ruling(self, tool: Tool, kinds: frozenset[Kind]) -> Ruling:
        ruling = self._resolver.ruling(ProposedChange(tool.name, kinds, "client"), tool.digest)
        # What a Toolbox sends was judged on entering the box, and the box must know which version the model has.
        if ruling.action != "allow" and kinds and self._resolver.passed_a_toolbox(tool.digest):
            return self._ruling(tool, _UNCHANGED)
        return ruling

    def _log(self, tool: Tool, kinds: Collection[str], ruling: Ruling, old: Tool | None = None) -> None:
        routine = "declare" in kinds
        reason = ruling.reason or ("it left the request" if "remove" in kinds else "the request declared it")
        replaces = old.digest if old and old.digest != tool.digest else ""
        self.events.append(VersionEvent(tool, self._asker, kinds, ruling.action, "client", reason, routine, replaces))


def read_policy(table: dict[str, Any]) -> Policy:
    rules = table.get("rules")
    for position, rule in enumerate(rules if isinstance(rules, list) else [], start=1):
        if isinstance(rule, dict):
            if "remove" in str(rule.get("change")):
                raise SettingsError(f"Rule {position} of [policy] names `remove`, but removals always pass. Delete it.")
            convert(rule, Rule, f"rule {position} of [policy]")
    return convert(table, Policy, "[policy]")


def describe(database: Database, event: VersionEvent, *, with_store: bool = False) -> str:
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
