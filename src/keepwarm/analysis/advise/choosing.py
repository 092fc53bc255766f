"""Trying each candidate on top of those already taken, and keeping the ones that pay."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import structs

from keepwarm.analysis.advise import candidates
from keepwarm.analysis.advise.edits import names_its_user
from keepwarm.analysis.advise.items import LEAST_SHARE, NAME_THE_USER, Item, is_worthwhile
from keepwarm.analysis.advise.signs import may_gain_from_splits
from keepwarm.analysis.advise.trials import Proposal, Result, Trials, would_save_usd
from keepwarm.analysis.explain.misses import TOOL_CAUSES
from keepwarm.analysis.explain.report import Cause, Report
from keepwarm.settings import Settings

_NEED_A_NAME = {"volatile", "history", "instructions"}  # These keep text that may be one user's own.
_NEARLY = 0.8
# A miss that comes with a change of tools is blamed on the tools, though the prompt may have forced it.
_OF_THE_HEAD: tuple[Cause, ...] = ("system_changed", *TOOL_CAUSES)
_OF_ANY_CHANGE: tuple[Cause, ...] = ("rebased", "no_marker")  # keepwarm gave up the cache for it, or never wrote one
_CURES: dict[str, tuple[Cause, ...]] = {
    "history": ("history_changed",),
    "name_the_user": (*_OF_THE_HEAD, "history_changed"),
    **dict.fromkeys(("volatile", "workarounds", "instructions", "boundary_line"), _OF_THE_HEAD),
}


class Choice:
    def __init__(self, report: Report, trials: Trials, settings: Settings) -> None:
        self.items: list[Item] = []
        self._report, self._trials, self._settings = report, trials, settings
        self._taken = Proposal()
        self._as_it_is = self._best = trials.as_it_is()
        passed_over = self._try_settings()
        self._try_changes(passed_over)
        self._try_splits()

    @property
    def left_usd(self) -> dict[Cause, float]:
        """What each cause would still lose. Filler cannot repeat every kind of miss, and mends none that it lacks."""
        if not any(each.is_filler for each in self._trials.past):
            return self._best.lost_usd
        unmet = defaultdict[Cause, float](float)
        for conversation in self._report.conversations:
            for step in conversation.steps:
                would_be_carried = any(change.outcome == "carried" for change in step.changes)
                if step.miss and step.miss.cause not in self._as_it_is.lost_usd and not would_be_carried:
                    unmet[step.miss.cause] += (step.miss.cost_usd or 0) - would_save_usd(conversation, step)
        return self._best.lost_usd | unmet

    def _try_settings(self) -> list[Item]:
        """Gives those that did not pay."""
        passed_over: list[Item] = []
        for candidate in candidates.settings_to_try(self._report, self._trials.past, self._settings):
            adds = candidate.settings.items() - self._taken.settings.items()
            was_tried = any(adds == other.settings.items() for other in passed_over)
            if not adds or was_tried or not self._may_pay(candidate, self._best):
                continue
            if not self._take(*self._priced(candidate, self._taken)):
                passed_over.append(candidate)
        return passed_over

    def _try_changes(self, passed_over: list[Item]) -> None:
        """The mildest is taken, unless another saves clearly more."""
        options: list[tuple[Item, Proposal, Result]] = []
        for item, proposal in self._changes(passed_over):
            cheapest = min([self._best, *(result for _, _, result in options)], key=lambda result: result.input_usd)
            if self._may_pay(item, cheapest):
                options.append(self._priced(item, proposal))
        most = max((item.saves_usd for item, _, _ in options), default=0)
        for item, proposal, result in options:
            if item.saves_usd >= _NEARLY * most and self._take(item, proposal, result):
                return

    def _changes(self, passed_over: list[Item]) -> Iterator[tuple[Item, Proposal]]:
        """The name alone comes first, since the boundary line or a setting that needs it may be in use already."""
        lacks_names = not all(map(names_its_user, self._trials.past))
        named = self._taken._replace(named=lacks_names)
        if lacks_names:
            yield NAME_THE_USER, named
        then = [(item, named) for item in passed_over if lacks_names and item.settings.keys() & _NEED_A_NAME]
        if item := candidates.boundary_line(self._report, self._trials.past):
            then.append((item, named._replace(with_boundary=True)))
        # A pattern needs no change of the prompt, and the boundary line leaves less old text in view than the rest.
        then.sort(key=lambda pair: ("volatile" not in pair[0].settings, not pair[1].with_boundary))
        for item, proposal in then:
            yield _after_naming_the_user(item) if lacks_names else item, proposal

    def _try_splits(self) -> None:
        if not may_gain_from_splits(self._report, self._settings):
            return
        item, proposal, result = self._priced(candidates.own_block(self._trials.past), self._taken)
        # Filler has no text in common, so what real messages shared is priced from their misses.
        if all(each.is_filler for each in self._trials.past) and (shared_usd := self._lost_in_shared_messages()):
            item = structs.replace(item, saves_usd=item.saves_usd + shared_usd, basis="estimate")
        self._take(item, proposal, result)

    def _lost_in_shared_messages(self) -> float:
        return sum(
            max(0, (step.miss.cost_usd or 0) - would_save_usd(conversation, step))
            for conversation in self._report.conversations
            for step in conversation.steps
            if step.miss and step.miss.topic == "messages_shared"
            if self._settings.profiles.get(step.model).model.binds_thinking
        )

    def _may_pay(self, item: Item, after: Result) -> bool:
        """A rehearsal takes seconds, and a cure cannot save more than is still lost to what it cures."""
        if item.code not in _CURES:
            return True
        left = sum(after.lost_usd.get(cause, 0) for cause in (*_CURES[item.code], *_OF_ANY_CHANGE))
        return left > LEAST_SHARE * (self._report.cost_usd or 0)

    def _priced(self, item: Item, proposal: Proposal) -> tuple[Item, Proposal, Result]:
        proposal = proposal._replace(settings={**proposal.settings, **item.settings})
        result = self._trials.under(proposal)
        basis = "sample" if self._trials.is_sample else "rehearsal"
        return structs.replace(item, saves_usd=self._best.input_usd - result.input_usd, basis=basis), proposal, result

    def _take(self, item: Item, proposal: Proposal, result: Result) -> bool:
        if not is_worthwhile(item, self._report):
            return False
        self.items.append(item)
        self._taken, self._best = proposal, result
        return True


def _after_naming_the_user(item: Item) -> Item:
    title = f"{NAME_THE_USER.title} Then {item.title[0].lower()}{item.title[1:]}"
    detail = f"{item.detail} {NAME_THE_USER.detail}"
    return structs.replace(item, kind="application", title=title, detail=detail, needs_named_users=True)
