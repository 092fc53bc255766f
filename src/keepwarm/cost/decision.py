"""The cheapest of a request's faithful forms, split or not, with its markers."""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec import Struct, structs

from keepwarm.api.layout import NOWHERE, At, Layout, is_inside_a_block
from keepwarm.api.limits import LONG, MAX_MARKERS, SHORT
from keepwarm.api.markers import MESSAGES, Marker, message_markers
from keepwarm.cost.cache_map import View, Warm
from keepwarm.cost.classes import New, Seen, between
from keepwarm.cost.forecast import MOST_REFRESHES, Forecast, Rates
from keepwarm.cost.markers import Marking, as_before, choose_markers
from keepwarm.cost.pricing import Pricing, points_of
from keepwarm.cost.sightings import Recall, Sighting, recall
from keepwarm.cost.survey import Candidate, Snapshot, Survey, most_requests_to_come
from keepwarm.cost.tuning import LEAST_GAIN, LEAST_SHARE, SMALLEST_REFRESHED_TOKENS
from keepwarm.rewrite.inputs import Inputs
from keepwarm.rewrite.reasons import Reason, Why

_OWN_HISTORY = Seen(in_head=False, is_shared=False, is_frequent=False)


class Choices(Struct, frozen=True):
    """What a decision owed to other conversations. A recording keeps it, so that a replay can decide the same."""

    markers: list[Marker]
    split_sections: frozenset[int] = frozenset()
    rebase: Reason | None = None  # if it rebased by price


class Decision(NamedTuple):
    candidate: Candidate
    recall: Recall
    view: View  # of the candidate's layout, split as decided
    markers: list[Marker]
    read: Warm
    rebase: Reason | None = None  # if it is a rebase by price
    passed_over: tuple[Layout, Recall] | None = None  # a rebase that other conversations may find worth it

    @property
    def layout(self) -> Layout:
        return self.view.layout

    @property
    def choices(self) -> Choices:
        return Choices(self.markers, self.layout.split_sections, self.rebase)

    def shared_through(self) -> list[At]:
        """The points up to which other conversations have sent the same: in the head, and in the messages."""
        stretches = self.recall.sighting.stretches
        ends = {stretch.kind.in_head: stretch.end for stretch in stretches if stretch.kind.is_shared}.values()
        return [at for at in self.recall.points if round(self.layout.tokens_at(at)) in ends] if ends else []

    def shared_head(self) -> At:
        """As much of the head as other conversations have too, or else all of it."""
        return next((at for at in self.shared_through() if at[0] != MESSAGES), self.layout.end_of_head)

    def new_keys(self) -> list[int]:
        return [self.layout.key(at) for at in self.recall.points if at > self.recall.seen_through]

    def sightings_to_store(self, known: Mapping[int, Sighting]) -> dict[int, Sighting]:
        sightings, own = self._unsent_sightings(known), self.recall.sighting
        for at in self.recall.points:
            before = known.get(key := self.layout.key(at))
            # A head that many requests send at once is not stored again for each, or they would queue for its row.
            was_just_sent = before and before.was_sent and own.at - before.at < 1
            is_unchanged = before and was_just_sent and before.stretches[0] == own.stretches[0]
            if not (is_unchanged and self.layout.tokens_at(at) <= own.stretches[0].end + 1):
                sightings[key] = own
        return sightings

    def _unsent_sightings(self, known: Mapping[int, Sighting]) -> dict[int, Sighting]:
        """Of the head that was passed over, so that the next conversation to want it sees that it is shared."""
        if self.passed_over is None:
            return {}
        layout, recalled = self.passed_over
        unsent = structs.replace(recalled.sighting, scale=0)
        head = [layout.key(at) for at in recalled.points if at[0] != MESSAGES]
        return {key: unsent for key in head if key not in known or not known[key].was_sent}

    def landmarks(self) -> tuple[At, ...]:
        """The places that the next request should look up, though they lie before what it adds."""
        last_hour = max((at for at, entry in self.view.warm.items() if entry.lifetime == LONG), default=NOWHERE)
        places = {*map(self.layout.place_of, self.markers), *self.shared_through(), last_hour}
        places.update(at for at in self.view.warm if at[0] != MESSAGES)
        return tuple(sorted(places - {NOWHERE}))


def decide(survey: Survey, snapshot: Snapshot, recorded: Choices | None = None) -> Decision:
    default = _mark(survey, snapshot, _look_at(survey, survey.default, snapshot, recorded), recorded)
    if survey.rebased is None:
        return default
    rebased = _look_at(survey, survey.rebased, snapshot, recorded)
    if reason := recorded.rebase if recorded else _why_rebase(survey, snapshot, default, rebased):
        return _mark(survey, snapshot, rebased, recorded)._replace(rebase=reason)
    is_new_change = bool(survey.default.form.carried)
    return default._replace(passed_over=(survey.rebased.layout, rebased.recall)) if is_new_change else default


class _Known(NamedTuple):
    """A candidate, with what the snapshot says of it."""

    candidate: Candidate
    recall: Recall
    views: list[View]  # one for each way to split it


def _look_at(survey: Survey, candidate: Candidate, snapshot: Snapshot, recorded: Choices | None) -> _Known:
    ways = candidate.ways_to_split
    if recorded and recorded.split_sections in ways:
        ways = [recorded.split_sections]
    recalled = recall(survey.inputs, survey.delta, candidate.outline, snapshot.sightings)
    return _Known(candidate, recalled, [_view(survey, candidate, snapshot, way) for way in ways])


def _mark(survey: Survey, snapshot: Snapshot, known: _Known, recorded: Choices | None) -> Decision:
    inputs, (candidate, recalled, views) = survey.inputs, known
    if (fixed := _fixed_markers(inputs, candidate, views[0].layout, recorded)) is not None:
        return Decision(candidate, recalled, views[0], fixed, views[0].read_by(fixed))

    sighting = recalled.sighting
    rates = _rates(inputs, snapshot, candidate.layout.tokens * sighting.scale)
    if candidate.is_steady:
        new = [stretch for stretch in sighting.stretches if isinstance(stretch.kind, New)]
        worths = [snapshot.forecast.worth(each.kind, rates, sighting.real_tokens(each)) for each in new]
        if markers := as_before(inputs, views[0], candidate.theirs, recalled.points[-1], worths, rates):
            return Decision(candidate, recalled, views[0], markers, views[0].deepest())
    view, markers = _cheapest_way_to_split(inputs, snapshot.forecast, known, rates)
    return Decision(candidate, recalled, view, markers, view.read_by(markers))


def _cheapest_way_to_split(
    inputs: Inputs, forecast: Forecast, known: _Known, rates: Rates
) -> tuple[View, list[Marker]]:
    """With the best markers for it."""
    candidate, recalled, views = known
    # Leaving the way that is cached has to gain something, or a fleet would pay to go back and forth.
    usual = max(views, key=lambda view: view.deepest().at)
    options: list[tuple[float, View, Marking]] = []
    for view in views:
        if view is views[0] or view is usual or _opens_a_point(view, usual, recalled):
            places = sorted({*recalled.points, *view.warm})
            points = points_of(view, places, recalled.sighting, forecast, rates)
            pricing = Pricing(view, points, rates, forecast.price_of_any_marker)
            marking = choose_markers(inputs, view.layout, pricing, candidate.theirs, recalled.sighting.scale)
            changed_sections = view.layout.split_sections ^ usual.layout.split_sections
            options.append((marking.price + LEAST_GAIN * len(changed_sections), view, marking))
    _, view, marking = min(options, key=lambda option: option[0])
    return view, marking.markers


def _view(survey: Survey, candidate: Candidate, snapshot: Snapshot, way: frozenset[int]) -> View:
    inputs, layout = survey.inputs, candidate.layout.with_splits(way)
    keys = candidate.entry_keys(layout, survey.world, snapshot.sightings)
    view = View.of(layout, survey.world, keys, snapshot.entries, inputs.now, survey.run)
    keeps_being_cleared = inputs.parent and inputs.parent.turn.trace.cleared.keeps_moving
    return view.without_messages() if keeps_being_cleared and inputs.request.asks_for_clearing else view


def _opens_a_point(view: View, usual: View, recalled: Recall) -> bool:
    """Another way to split is worth pricing only if it lets a marker stand where none could."""
    opened = view.layout.split_sections - usual.layout.split_sections
    return any(is_inside_a_block(at) and at[0] in opened for at in recalled.points)


def _fixed_markers(
    inputs: Inputs, candidate: Candidate, layout: Layout, recorded: Choices | None
) -> list[Marker] | None:
    """None if keepwarm is free to choose."""
    form, theirs = candidate.form, candidate.theirs
    if recorded and all(layout.has(layout.place_of(marker)) or marker.origin == "top" for marker in recorded.markers):
        return recorded.markers
    if form.repeats and inputs.parent:
        # The parent's stand, unless the client has since marked the part of the reply that it sends back.
        trace = inputs.parent.turn.trace
        has_marked = any(m.section == MESSAGES and m.entry >= trace.end and m.origin != "top" for m in theirs)
        return theirs if has_marked or not trace.markers else list(trace.markers)
    if form.action == "passed" or inputs.options.markers == "off":
        return theirs
    is_over_the_limit = len(theirs) > MAX_MARKERS
    if inputs.options.markers == "keep" and is_over_the_limit:
        return theirs
    if inputs.purpose != "messages" or not inputs.may_place_markers:
        # The oldest markers in the messages go first, since later ones cover them.
        by_need = sorted(theirs[:-1], key=lambda marker: marker.section != MESSAGES)
        return sorted([*by_need[1 - MAX_MARKERS :], theirs[-1]]) if is_over_the_limit else theirs
    return None


def _rates(inputs: Inputs, snapshot: Snapshot, tokens: float) -> Rates:
    model = inputs.profile.model
    rates, may_refresh = Rates.of(model), snapshot.refresh_cap_usd and tokens >= SMALLEST_REFRESHED_TOKENS
    if not (may_refresh and model.prices and model.prices.cache_read and inputs.request.can_be_refreshed):
        return rates
    affordable = snapshot.refresh_cap_usd / (tokens * model.prices.cache_read / 1e6)
    return rates._replace(refreshes=min(int(affordable), MOST_REFRESHES))


def _price_now(
    layout: Layout,
    warm: Warm,
    recalled: Recall,
    forecast: Forecast,
    rates: Rates,
    lifetime: int,
    *,
    is_a_mode: bool = False,
) -> float:
    """Of reading what is warm and writing the rest. All who will read a shared stretch bear a part of its write.

    Others are likely to switch to the same mode, so its head counts as shared even for the first who sends it.
    """
    read, size = round(layout.tokens_at(warm.at)), round(layout.tokens)
    borne_by_others = sum(
        stretch.tokens * (1 - 1 / (1 + forecast.returns_to_come(stretch.kind, lifetime)))
        for stretch in between(recalled.sighting.stretches, read, size)
        if stretch.kind.is_shared or (is_a_mode and stretch.kind.in_head)
    )
    written = size - read - borne_by_others
    return (size - written) * rates.read + written * rates.write(lifetime)


def _why_rebase(survey: Survey, snapshot: Snapshot, carried: Decision, rebased: _Known) -> Reason | None:
    """None if carrying is cheaper, over this request and all that are expected to follow it."""
    inputs, forecast = survey.inputs, snapshot.forecast
    rates, warm = Rates.of(inputs.profile.model), carried.view.deepest()
    lifetime = warm.lifetime or SHORT

    caches_messages = any(m.section == MESSAGES for m in (*carried.markers, *message_markers(inputs.request)))
    requests_to_come = min(forecast.returns_to_come(_OWN_HISTORY, lifetime), most_requests_to_come(inputs))
    dead_weight = survey.overhead * (rates.read if caches_messages else 1) * requests_to_come
    carrying = _price_now(carried.layout, warm, carried.recall, forecast, rates, lifetime) + dead_weight

    rebased_layout, rebased_warm = rebased.candidate.layout, max(view.deepest() for view in rebased.views)
    is_a_mode = carried.candidate.form.supersedes
    rebasing = _price_now(rebased_layout, rebased_warm, rebased.recall, forecast, rates, lifetime, is_a_mode=is_a_mode)
    gain = carrying - rebasing
    if gain <= min(LEAST_GAIN, LEAST_SHARE * carrying):
        return None
    if not warm.lifetime:
        return Why.cold_cache()
    if rebased_warm.at >= rebased_layout.end_of_head:
        return Why.head_is_cached()
    if rebased.recall.seen_through >= rebased_layout.end_of_head:
        return Why.head_is_shared()
    return Why.carrying_is_dearer()
