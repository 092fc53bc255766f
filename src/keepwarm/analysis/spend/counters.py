"""The figures behind /metrics. They only ever grow, and their number is bounded whatever clients send."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct, field

from keepwarm.analysis.pilot.measures import Calls, Measures, Tally, ToolVersion
from keepwarm.api.limits import DAY_SECONDS
from keepwarm.api.profiles import Profiles
from keepwarm.labels import stored_labels, write_labels
from keepwarm.store.totals import Kind, Sums
from keepwarm.text import printable, shorten

MAX_LABEL_NAMES = 8
MAX_LABEL_VALUES = 50  # of each name
MAX_LABEL_SETS = 250
MAX_TOOL_VERSIONS = 200
MAX_CHANGES = 20
OTHER = "(other)"
_IDLE_DAYS = 2  # Where a limit was reached, what has not been seen for longer makes room.

Tool = tuple[str, str]  # its name and its version, as labels
ALL_TOOLS: Tool = ("", "")


class Source(NamedTuple):
    kind: Kind
    action: str
    is_refresh: bool


class Labelled(Struct):
    """The requests of one arm, model and set of labels."""

    actions: Counter[str] = field(default_factory=Counter)
    tokens: Counter[str] = field(default_factory=Counter)
    misses: Counter[str] = field(default_factory=Counter)  # by cause, as is the next
    lost_usd: dict[str, float] = {}
    failed: int = 0
    unpriced: int = 0
    cost_usd: float = 0
    saved_usd: float = 0

    def add(self, source: Source, sums: Sums) -> None:
        self.failed += sums.failed
        self.unpriced += sums.unpriced
        self.cost_usd += sums.cost_usd
        self.saved_usd += sums.saved_usd + sums.would_save_usd
        if source.is_refresh:  # Its read would flatter the share.
            return
        self.actions[source.action] += sums.requests
        tokens = sums.read_tokens, sums.written_tokens, sums.input_tokens, sums.output_tokens
        self.tokens.update(dict(zip(("read", "written", "uncached", "output"), map(int, tokens), strict=True)))
        if cause := source.kind.cause:
            self.misses[cause] += sums.misses
            self.lost_usd[cause] = self.lost_usd.get(cause, 0) + max(0, sums.lost_usd)


class Timed(Struct):
    """Counters cover all time, but a ratio or a percentile is of use only over a short one."""

    ever: Tally = field(default_factory=Tally)
    today: Tally = field(default_factory=Tally)


class Followed(Struct):
    """A tool version that has series of its own."""

    digest: str
    seen: int  # the day
    changed: float = 0  # when it was first seen to come, go, replace another or be replaced


class Counters(Struct):
    since: float = 0
    day: int = 0
    labelled: dict[tuple[str, str, str], Labelled] = {}  # by arm, model and labels
    timed: dict[tuple[str, str, Tool], Timed] = {}  # by arm, model and a version that was in force
    calls: dict[tuple[str, str, Tool], Calls] = {}
    label_sets: dict[str, int] = {}  # the day that each was last seen
    tools: dict[Tool, Followed] = {}
    is_crowded: bool = False

    def add(self, times: Sequence[float], sums: Mapping[Source, Sums], measures: Measures, profiles: Profiles) -> None:
        """One batch of requests, which started at these times."""

        def known(model: str) -> str:
            return name if (name := profiles.get(model).model_id) in profiles.models else OTHER

        self.since = self.since or min(times)
        if (day := int(max(times) // DAY_SECONDS)) != self.day:
            self._begin(day)
        values = self._label_values()
        for source, amount in sums.items():
            key = source.kind.arm, known(source.kind.model), self._bounded(source.kind.labels, values)
            (self.labelled.get(key) or self.labelled.setdefault(key, Labelled())).add(source, amount)
        self._follow_tools(measures, max(times))
        for (group, version), seen in measures.calls.items():
            tool = _labels_of(version) if _labels_of(version) in self.tools else (OTHER, OTHER)
            self.calls.setdefault((group.arm, known(group.model), tool), Calls()).add(
                seen.calls, seen.errors, seen.retries
            )
        followed = [version for version in measures.sets.versions if _labels_of(version) in self.tools]
        tallies = [(group, ALL_TOOLS, tally) for group, tally in measures.groups().items()]
        tallies += [(group, _labels_of(version), tally) for group, version, tally in measures.in_force(followed)]
        for group, tool, tally in tallies:
            place = group.arm, known(group.model), tool
            timed = self.timed.get(place) or self.timed.setdefault(place, Timed())
            timed.ever.merge(tally)
            timed.today.merge(tally)

    def newest_changes(self) -> set[Tool]:
        changed = sorted((each.changed, tool) for tool, each in self.tools.items() if each.changed)
        return {tool for _, tool in changed[-2 * MAX_CHANGES :]}

    def drop(self, tools: Collection[Tool] = (), label_sets: Collection[str] = ()) -> None:
        """Their series end. To add them to another would show as a burst of traffic."""
        self.tools = {tool: each for tool, each in self.tools.items() if tool not in tools}
        self.timed = {key: each for key, each in self.timed.items() if key[2] not in tools}
        self.calls = {key: each for key, each in self.calls.items() if key[2] not in tools}
        self.label_sets = {labels: day for labels, day in self.label_sets.items() if labels not in label_sets}
        self.labelled = {key: each for key, each in self.labelled.items() if key[2] not in label_sets}

    def _begin(self, day: int) -> None:
        if day == self.day - 1:
            return  # These began just before midnight.
        self.day = day
        for timed in self.timed.values():
            timed.today = Tally()
        if self.is_crowded:
            self.is_crowded = False
            idle_tools = {tool for tool, each in self.tools.items() if each.seen < day - _IDLE_DAYS}
            self.drop(idle_tools, {labels for labels, seen in self.label_sets.items() if seen < day - _IDLE_DAYS})

    def _label_values(self) -> dict[str, set[str]]:
        values: dict[str, set[str]] = {}
        for labels in self.label_sets:
            for name, value in stored_labels(labels).items():
                values.setdefault(name, set()).add(value)
        return values

    def _bounded(self, labels: str, values: dict[str, set[str]]) -> str:
        """Each name has its own limit, so that one with endless values does not crowd out the others."""
        if labels and labels not in self.label_sets:
            kept = {}
            for name, value in stored_labels(labels).items():
                if name in values or len(values) < MAX_LABEL_NAMES:
                    seen = values.setdefault(name, set())
                    kept[name] = value if value in seen or len(seen) < MAX_LABEL_VALUES else OTHER
                    seen.add(kept[name])
            bounded = write_labels(kept)
            if bounded not in self.label_sets and len(self.label_sets) >= MAX_LABEL_SETS:
                bounded = write_labels(dict.fromkeys(kept, OTHER))  # of which the limit on names allows only so many
            self.is_crowded |= bounded != labels
            labels = bounded
        if labels:
            self.label_sets[labels] = self.day
        return labels

    def _follow_tools(self, measures: Measures, now: float) -> None:
        """A version is followed from its first call, so that it has a past to compare with when it is replaced."""
        changed = [each for change in measures.changes(MAX_CHANGES) for each in (change.old, change.new) if each]
        names = {name for name, _ in self.tools}
        newer = [version for version in measures.sets.versions if _labels_of(version)[0] in names]
        for version in [*sorted(measures.first_called, key=measures.first_called.__getitem__), *changed, *newer]:
            if (tool := _labels_of(version)) in self.tools or len(self.tools) < MAX_TOOL_VERSIONS:
                self.tools.setdefault(tool, Followed(version.digest, self.day)).seen = self.day
            else:
                self.is_crowded = True
        alike = defaultdict[str, list[Followed]](list)
        for (name, _), each in self.tools.items():
            alike[name] += [each] if each.digest else []
        redefined = [each for versions in alike.values() if len(versions) > 1 for each in versions]
        for followed in [*redefined, *filter(None, (self.tools.get(_labels_of(version)) for version in changed))]:
            followed.changed = followed.changed or now


def _labels_of(version: ToolVersion) -> Tool:
    return shorten(printable(version.name), 128), version.label
