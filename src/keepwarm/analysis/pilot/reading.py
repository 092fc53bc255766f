"""Reading one ledger for a comparison."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from keepwarm.analysis.pilot.compare import Comparison, Sample, compare
from keepwarm.analysis.pilot.measures import Measures
from keepwarm.analysis.pilot.steps import Finished, Follower
from keepwarm.labels import stored_labels
from keepwarm.store.ledger import Ledger


def has_labels(step: Finished, wanted: Mapping[str, str]) -> bool:
    return not wanted or wanted.items() <= stored_labels(step.labels).items()


class Pilot:
    def __init__(self, ledger: Ledger, *, by_arm: bool = True) -> None:
        self.measures = Measures(ledger)
        self.samples: dict[str, Sample] = defaultdict(Sample)
        self._database, self._by_arm = ledger.database, by_arm

    def read(
        self,
        since: float = 0,
        wants: Callable[[Finished], bool] = lambda step: True,
        advance: Callable[[int], None] = lambda count: None,
    ) -> "Pilot":
        """`advance` is told now and then how many requests have been read."""
        for count, step in enumerate(Follower(self._database, since).new_steps()):
            if count % 1000 == 0:
                advance(count)
            if wants(step):
                self.add(step)
        return self

    def add(self, step: Finished) -> None:
        self.measures.add(step)
        self.samples[step.arm if self._by_arm else ""].add(step)

    def arms(self, names: Iterable[str] = ()) -> Comparison:
        """By default, keepwarm against the holdout, or else against what was only observed."""
        untouched = next((arm for arm in ("holdout", "observe") if self.samples[arm].conversations), "holdout")
        first, second = names or (untouched, "keepwarm")
        comparison = compare((first, self.samples[first]), (second, self.samples[second]))
        if not self.samples["holdout"].conversations and first == "holdout":
            comparison.notes.append("To get a holdout, run `keepwarm serve --holdout 20`.")
        if "observe" in (first, second):
            comparison.notes.append("These arms ran at different times, so the traffic itself may differ.")
        return comparison
