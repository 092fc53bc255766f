"""Whether a definition passes, and what takes its place if not. The gateway and the toolbox both ask here."""

import time
from collections.abc import Collection, Sequence
from functools import lru_cache, partial

from keepwarm.api.memo import Memo
from keepwarm.api.tools import Tool
from keepwarm.policy.rules import Policy, ProposedChange, Ruling
from keepwarm.store import versions
from keepwarm.store.base import Database
from keepwarm.store.versions.owners import Asker
from keepwarm.store.versions.terms import Kind

MOST_CACHED = 50_000  # entries, in each cache


class Resolver:
    """The policy with the operators' decisions for one application. It holds until the store's epoch moves on."""

    def __init__(self, database: Database, policy: Policy, epoch: int, app: str) -> None:
        self.policy, self.epoch = policy, epoch
        self.decisions = versions.decisions(database, app)
        self.withdrawn = frozenset(digest for digest, each in self.decisions.items() if each.withdraws)
        self.retired = versions.retired(database)
        self.passed_a_toolbox = lru_cache(MOST_CACHED)(partial(versions.passed_a_toolbox, database, app))
        self.recorded = Memo[bool](MOST_CACHED)  # the refusals that are in the log already
        self._judge = lru_cache(MOST_CACHED)(policy.judge)  # It is asked about every tool of every request.
        self._stand_in = lru_cache(256)(partial(versions.stand_in, database, self.decisions))
        self._standings = Memo[versions.Standing](MOST_CACHED)
        self._is_refused = Memo[bool](MOST_CACHED)  # by digest, whether it is held or denied for anybody
        self._declared = Memo[float](MOST_CACHED)  # when an owner's list of tools was last found recorded
        self._database = database

    def ruling(self, change: ProposedChange, digest: str) -> Ruling:
        return self._judge(change, self.decisions.get(digest))

    def fallbacks(self, asker: Asker, refused: Tool, kinds: Collection[Kind], in_force: Tool | None) -> list[Tool]:
        """What may take the place of a refused definition, best first. Each must still pass the policy itself.

        The version in force comes before the one from the store, unless an operator chose that one by a rollback.
        """
        predates_the_asker = in_force is None and "add" not in kinds
        earlier = self._stand_in(asker, refused) if refused.digest in self.withdrawn or predates_the_asker else None
        decision = self.decisions.get(refused.digest)
        is_rolled_back = decision is not None and decision.verdict == "rolled back"
        return [tool for tool in ((earlier, in_force) if is_rolled_back else (in_force, earlier)) if tool]

    def look_up(self, digests: Sequence[str]) -> None:
        """Read at once what `refused_kinds` would read for each of these."""
        if unknown := [digest for digest in digests if self._is_refused.get(digest) is None]:
            refused = versions.refused(self._database, unknown)
            for digest in unknown:
                self._is_refused.put(digest, digest in refused, 1)

    def refused_kinds(self, asker: Asker, digest: str) -> frozenset[Kind]:
        """Why a definition was refused before. It is judged so again, or else starting afresh would get it through."""
        standing = None if self._is_refused.get(digest) is False else self.standing(asker, digest)
        return standing.kinds if standing and not standing.allowed else frozenset()

    def declare(self, asker: Asker, digests: Sequence[str]) -> set[str]:
        """Note that a conversation began with these allowed definitions. Returns those that must be recorded singly."""
        key = asker.owner, hash(tuple(digests))
        # Half the period, since what was found fresh may have been about to need its renewal.
        if time.time() - (self._declared.get(key) or 0) < versions.RENEW_SECONDS / 2:
            return set()
        left = versions.declare(self._database, asker, digests)
        if not left:
            self._declared.put(key, time.time(), 1)
        return left

    def has_passed(self, asker: Asker, digest: str) -> bool:
        standing = self.standing(asker, digest)
        return bool(standing and standing.allowed)

    def standing(self, asker: Asker, digest: str) -> versions.Standing | None:
        found = self._standings.get((asker.owner, digest))
        if found is None and (found := versions.standing(self._database, asker, digest)):
            self._standings.put((asker.owner, digest), found, 1)
        return found
