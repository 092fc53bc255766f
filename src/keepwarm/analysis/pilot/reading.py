"""Reading one ledger for a comparison."""

from collections import defaultdict
from collections.abc import Iterable

from keepwarm.analysis.pilot.compare import Comparison, Sample, compare
from keepwarm.analysis.pilot.measures import Measures
from keepwarm.analysis.pilot.steps import Follower, Step
from keepwarm.api.profiles import Profiles
from keepwarm.store.ledger import Ledger


class Pilot:
    def __init__(self, ledger: Ledger, *, by_arm: bool = True) -> None:
        self.measures = Measures(ledger)
        self.samples: dict[str, Sample] = defaultdict(Sample)
        self._by_arm = by_arm

    def add(self, step: Step) -> None:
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


def read_pilot(ledger: Ledger, profiles: Profiles, *, by_arm: bool, model: str | None, since: float) -> Pilot:
    pilot, wanted = Pilot(ledger, by_arm=by_arm), model and profiles.get(model).model_id
    for step in Follower(ledger.database, since).new_steps():
        if not wanted or profiles.get(step.model).model_id == wanted:
            pilot.add(step)
    return pilot
