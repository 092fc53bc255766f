"""The pilot measures, summed per arm, model and tool version. docs/pilot.md defines them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import NamedTuple

from keepwarm.analysis.pilot.steps import Finished
from keepwarm.store import versions
from keepwarm.store.ledger import Ledger, Row

PERCENTILES = (50, 95, 99)
# In milliseconds, at most 5% apart, so that memory stays fixed and a percentile is within 2.5%.
_EDGES = [
    mantissa * 10**power / 1000
    for power in range(9)
    for mantissa in (*range(100, 200, 5), *range(200, 500, 10), *range(500, 1000, 20))
]


@dataclass(slots=True)
class Histogram:
    counts: Counter[int] = field(default_factory=Counter)
    total_ms: float = 0

    def add(self, ms: float | None) -> None:
        if ms is not None:
            self.counts[bisect_left(_EDGES, ms)] += 1
            self.total_ms += ms

    def merge(self, other: "Histogram") -> None:
        self.counts.update(other.counts)
        self.total_ms += other.total_ms

    def up_to(self, ms: float) -> int:
        edge = bisect_left(_EDGES, ms)
        return sum(count for bucket, count in self.counts.items() if bucket <= edge)

    def percentile(self, percent: float) -> float | None:
        if not (buckets := sorted(self.counts)):
            return None
        ranks = [*accumulate(self.counts[bucket] for bucket in buckets)]
        bucket = buckets[bisect_left(ranks, ranks[-1] * percent / 100)]
        around = _EDGES[max(0, bucket - 1) : bucket + 1]
        return float(sum(around) / len(around))


@dataclass(slots=True)
class Calls:
    calls: int = 0
    errors: int = 0
    retries: int = 0

    def add(self, calls: int, errors: int, retries: int) -> None:
        self.calls += calls
        self.errors += errors
        self.retries += retries

    @property
    def error_rate(self) -> float | None:
        return self.errors / self.calls if self.calls else None


@dataclass(slots=True)
class Totals:
    """The sums over any set of requests, such as one conversation or one arm."""

    requests: int = 0
    failed: int = 0
    unpriced: int = 0
    uncached: int = 0
    read: int = 0
    written: int = 0
    output: int = 0
    cost_usd: float = 0
    saved_usd: float = 0
    tools: Calls = field(default_factory=Calls)

    @property
    def prompt(self) -> int:
        return self.uncached + self.read + self.written

    @property
    def read_share(self) -> float | None:
        return self.read / self.prompt if self.prompt else None

    def count(self, step: Finished) -> bool:
        """Returns whether it was a request. A refresh adds only its cost, since its read would flatter the share."""
        if step.uncached is not None:
            self.cost_usd += step.cost_usd or 0
            self.saved_usd += step.saved_usd or 0
            self.unpriced += step.cost_usd is None
        if step.kind == "refresh":
            return False
        self.requests += 1
        self.failed += not step.answered
        if step.uncached is not None:
            self.uncached += step.uncached
            self.read += step.read
            self.written += step.written
            self.output += step.output
        return True


_SUMS = [each.name for each in fields(Totals) if each.name != "tools"]


@dataclass(slots=True)
class Tally(Totals):
    """Totals, with the actions and the times, which would take too much room to keep for each conversation."""

    actions: Counter[str] = field(default_factory=Counter)
    first_output: Histogram = field(default_factory=Histogram)
    task: Histogram = field(default_factory=Histogram)

    def add(self, step: Finished) -> None:
        if self.count(step):
            self.actions[step.action] += 1
            self.first_output.add(step.first_output_ms)
            self.task.add(step.task_ms)

    def merge(self, other: "Tally") -> None:
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.actions.update(other.actions)
        self.first_output.merge(other.first_output)
        self.task.merge(other.task)
        self.tools.add(other.tools.calls, other.tools.errors, other.tools.retries)


class Group(NamedTuple):
    arm: str
    model: str


class ToolVersion(NamedTuple):
    name: str
    number: int | None = None  # None for a tool that was called without being in force
    digest: str = ""

    @property
    def label(self) -> str:
        return str(self.number or self.digest[:8] or "unknown")


class ToolChange(NamedTuple):
    """A tool that came, went or was redefined, with the sets of tools in force on either side."""

    old: ToolVersion | None
    new: ToolVersion | None
    before: set[int]
    after: set[int]


class ToolSets:
    """Each set of tools is an integer with one bit per version, since sets are many and mostly alike."""

    def __init__(self, ledger: Ledger) -> None:
        self.versions: list[ToolVersion] = []
        self._ledger = ledger
        self._places: dict[str, int] = {}
        self._named: dict[str, int] = defaultdict(int)
        self._sets: dict[bytes | None, int] = {None: 0}

    def of(self, stored: bytes | None) -> int:
        if (bits := self._sets.get(stored)) is None:
            tools = self._ledger.tools_in_force(Row(conversation="", started=0, tools=stored))
            bits = self._sets[stored] = sum({self._bit(tool.name, tool.digest) for tool in tools})
        return bits

    def _bit(self, name: str, digest: str) -> int:
        if digest not in self._places:
            self._places[digest] = len(self.versions)
            self._named[name] |= 1 << len(self.versions)
            self.versions.append(ToolVersion(name, versions.number(self._ledger.database, name, digest), digest))
        return 1 << self._places[digest]

    def version(self, bits: int, name: str) -> ToolVersion:
        found = bits & self._named.get(name, 0)
        return self.versions[found.bit_length() - 1] if found else ToolVersion(name)

    def mask(self, wanted: Iterable[ToolVersion]) -> int:
        return sum({1 << self._places[version.digest] for version in wanted})

    def having(self, version: ToolVersion) -> set[int]:
        bit = 1 << self._places[version.digest]
        return {bits for bits in self._sets.values() if bits & bit}

    def members(self, bits: int) -> Iterable[ToolVersion]:
        while bits:
            yield self.versions[place := bits.bit_length() - 1]
            bits ^= 1 << place


class Measures:
    def __init__(self, ledger: Ledger) -> None:
        self.calls: dict[tuple[Group, ToolVersion], Calls] = defaultdict(Calls)
        self.first_called: dict[ToolVersion, int] = {}
        self.sets = ToolSets(ledger)
        self._cells: dict[tuple[str, str, int], Tally] = defaultdict(Tally)
        self._moves: set[tuple[int, int]] = set()

    def add(self, step: Finished) -> None:
        bits = before = self.sets.of(step.tools)
        self._cells[step.arm, step.model, bits].add(step)
        if step.before.tools not in (step.tools, None) and step.kind == "message":
            self._moves.add((before := self.sets.of(step.before.tools), bits))
        # The calls that this request answers were made under its parent's tools.
        for name, failed, retried in step.calls():
            version = self.sets.version(before, name)
            self.calls[Group(step.arm, step.model), version].add(1, failed, retried)
            self._cells[step.arm, step.model, before].tools.add(1, failed, retried)
            if step.id <= self.first_called.get(version, step.id):
                self.first_called[version] = step.id

    def groups(self, sets: set[int] | None = None) -> dict[Group, Tally]:
        """Over all requests, or over those with one of these sets of tools in force."""
        found: dict[Group, Tally] = defaultdict(Tally)
        for (arm, model, bits), tally in self._cells.items():
            if sets is None or bits in sets:
                found[Group(arm, model)].merge(tally)
        return dict(sorted(found.items()))

    def in_force(self, wanted: Iterable[ToolVersion]) -> Iterator[tuple[Group, ToolVersion, Tally]]:
        """Tallies that add up to the requests which had each of these versions in force."""
        mask = self.sets.mask(wanted)
        alike: dict[tuple[Group, int], Tally] = defaultdict(Tally)
        for (arm, model, bits), tally in self._cells.items():
            alike[Group(arm, model), bits & mask].merge(tally)
        for (group, bits), tally in alike.items():
            yield from ((group, version, tally) for version in self.sets.members(bits))

    def changes(self, limit: int) -> list[ToolChange]:
        """Redefinitions, then tools that came or went within a conversation; the newest first."""
        sets, last = self.sets, dict[str, ToolVersion]()
        redefined = []
        for version in sorted(sets.versions, key=lambda each: (each.number or 0, each.digest)):
            if version.name in last:
                redefined.append((last[version.name], version))
            last[version.name] = version
        newest = {version: -place for place, version in enumerate(sets.versions)}
        redefined.sort(key=lambda pair: newest[pair[1]])
        found = [ToolChange(old, new, sets.having(old), sets.having(new)) for old, new in redefined[:limit]]

        moved: dict[tuple[ToolVersion, bool], ToolChange] = {}
        for before, after in self._moves:
            for came, others, bits in ((True, before, after & ~before), (False, after, before & ~after)):
                for version in sets.members(bits):
                    if not sets.version(others, version.name).digest:
                        old, new = (None, version) if came else (version, None)
                        change = moved.setdefault((version, came), ToolChange(old, new, set(), set()))
                        change.before.add(before)
                        change.after.add(after)
        return [*found, *(moved[key] for key in sorted(moved, key=lambda key: (newest[key[0]], not key[1])))][:limit]
