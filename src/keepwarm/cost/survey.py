"""Laying out a request's faithful forms, and saying what must be fetched to price them. Planning itself does no I/O."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from keepwarm.api.layout import INSERTED, At, Head, Layout, as_sent, is_inside_a_block
from keepwarm.api.limits import SHORT
from keepwarm.api.markers import MESSAGES, Marker, lifetime, message_markers
from keepwarm.api.tools import Tool
from keepwarm.cost import places
from keepwarm.cost.cache_map import Entry, Run, World, entry_keys
from keepwarm.cost.classes import between
from keepwarm.cost.forecast import Forecast, Rates
from keepwarm.cost.sightings import Outline, Sighting, read_sighting
from keepwarm.cost.tuning import MOST_REQUESTS_TO_COME
from keepwarm.rewrite import candidates, wire
from keepwarm.rewrite.delta import Delta
from keepwarm.rewrite.forms import Form, begin
from keepwarm.rewrite.inputs import Inputs, Rebase
from keepwarm.rewrite.limits import check_limits
from keepwarm.rewrite.offering import Offering, wanted_by
from keepwarm.rewrite.state import Parent


class Snapshot(NamedTuple):
    """All that the store knows and the planner needs."""

    entries: Mapping[int, Entry] = {}
    sightings: Mapping[int, Sighting] = {}
    forecast: Forecast = Forecast()
    refresh_cap_usd: float = 0  # what keep-alive could spend on a pause after this request


class Candidate(NamedTuple):
    """A form, as the cache would see it."""

    form: Form
    tools: tuple[Tool, ...]
    betas: tuple[str, ...]
    theirs: list[Marker]  # the client's markers
    outline: Outline
    ways_to_split: list[frozenset[int]]
    is_steady: bool = False  # It only adds a turn to its warm parent.

    @property
    def layout(self) -> Layout:
        return self.outline.layout

    def entry_keys(self, layout: Layout, world: World, sightings: Mapping[int, Sighting]) -> dict[At, int]:
        """There can be an entry only where a request has been sighted, or where an earlier release left one."""
        outline = self.outline
        known = (at for at in outline.places if outline.extends or at in outline.fixed or layout.key(at) in sightings)
        return entry_keys(layout, world, known)


class Survey(NamedTuple):
    inputs: Inputs
    world: World
    delta: Delta
    wanted: Offering
    run: Run
    default: Candidate
    overhead: int = 0  # how many more tokens that has than the client's request
    rebased: Candidate | None = None  # if a rebase is allowed, and may be cheaper

    @property
    def candidates(self) -> list[Candidate]:
        return [self.default, self.rebased] if self.rebased else [self.default]

    def sighting_keys(self) -> set[int]:
        return {each.layout.key(at) for each in self.candidates for at in each.outline.places}

    def entry_keys(self, sightings: Mapping[int, Sighting]) -> Iterator[int]:
        for each in self.candidates:
            for way in each.ways_to_split:
                yield from each.entry_keys(each.layout.with_splits(way), self.world, sightings).values()


def survey(inputs: Inputs, world: World = "wire") -> Survey:
    parent = inputs.parent
    wanted = wanted_by(inputs.request, parent.turn.state.touched if parent else {}, inputs.withdrawn)
    delta = Delta.of(inputs.request, parent)
    default = _lay_out(inputs, delta, candidates.default_form(inputs, wanted))
    surveyed = Survey(inputs, world, delta, wanted, _run(inputs, delta), default)
    form = default.form
    if not (parent and default.outline.extends and form.state.insertions):
        return surveyed

    clients_own = as_sent(inputs.request, inputs.profile, form.state.stripped)
    overhead = max(0, round(default.layout.tokens - clients_own.tokens))
    try:
        if overhead and not form.repeats:
            check_limits(inputs, parent, form.state, overhead)
    except Rebase as rebase:
        return surveyed._replace(default=_lay_out(inputs, delta, begin(inputs, wanted, "rebased", rebase.reason)))
    if not (candidates.may_rebase(inputs, form) and _a_rebase_could_gain(inputs, parent, delta, default, overhead)):
        return surveyed._replace(overhead=overhead)
    return surveyed._replace(overhead=overhead, rebased=_lay_out(inputs, delta, begin(inputs, wanted, "rebased", None)))


def most_requests_to_come(inputs: Inputs) -> float:
    """One conversation that has not ended yet is little evidence that it will go on for long."""
    return max(MOST_REQUESTS_TO_COME, inputs.depth / 2)


def _a_rebase_could_gain(inputs: Inputs, parent: Parent, delta: Delta, carried: Candidate, overhead: int) -> bool:
    """Laying out a second form takes time. It is spared where the most it saves is less than the least it costs."""
    trace, layout, state = parent.turn.trace, carried.layout, carried.form.state
    if not (parent.warm and trace.entries and trace.sighting) or delta.edited_at is not None:
        return True
    # Up to the first insertion, the client's own request may still be the one that is cached.
    has_the_same_head = candidates.has_the_clients_head(inputs.request, state)
    parting = (MESSAGES, state.insertions[0].at - 1, INSERTED) if has_the_same_head else layout.end_of_head
    cached = layout.tokens_at((MESSAGES, min(trace.entries[-1].message, layout.end[1]), INSERTED))
    history = between(read_sighting(trace.sighting).stretches, round(layout.tokens_at(parting)), round(cached))
    rewritten = sum([stretch.tokens for stretch in history if not stretch.kind.is_shared])

    rates = Rates.of(inputs.profile.model)
    said_now = layout.tokens - cached if carried.form.carried else 0
    most_saved = said_now * rates.write_long + overhead * rates.read * most_requests_to_come(inputs)
    return most_saved > rewritten * rates.miss(SHORT)


def _lay_out(inputs: Inputs, delta: Delta, form: Form) -> Candidate:
    request, state = inputs.request, form.state
    tools = wire.declared_tools(inputs, state)
    betas = request.betas if form.action == "passed" else wire.betas(inputs, state)
    head = Head(tools, state.in_prompt, (state.split or state.system).pieces, betas, state.effort)
    inserted = [(insertion.at, insertion.message) for insertion in state.insertions]
    layout = Layout(request, inputs.profile, head, inserted, state.stripped)

    theirs, ways = wire.client_markers(request, state, tools), candidates.ways_to_split(inputs, form)
    # Each is priced against all the others, so of a great many only a few can be.
    marked = set(places.spread(sorted({layout.place_of(marker) for marker in theirs})))
    parent = inputs.parent
    extends = parent is not None and form.action != "rebased" and not delta.parameters_changed
    only_adds = parent and parent.warm and delta.is_empty and form.action == "unchanged"
    may_keep_its_way = ways[0] == state.split_sections
    if only_adds and may_keep_its_way and (few := places.of_a_steady_request(inputs, layout, may_split=any(ways))):
        outline = Outline(layout, sorted(few | marked), marked, marked, extends)
        return Candidate(form, tools, betas, theirs, outline, ways[:1], is_steady=True)

    # Where a new prompt parts from others is noted even if it may not be split yet.
    many = places.of_any_request(inputs, delta, layout, extends=extends, may_split=any(ways) or not extends)
    # A section without a place to split at stays as it was.
    splittable = {at[0] for at in many if is_inside_a_block(at)}
    if not inputs.thinking_is_at_stake or not splittable:
        ways = [way for way in ways if way ^ ways[0] <= splittable]
    fixed = places.seams(layout, state) | marked
    return Candidate(form, tools, betas, theirs, Outline(layout, sorted(many | fixed), fixed, marked, extends), ways)


def _run(inputs: Inputs, delta: Delta) -> Run:
    """It must hold in both worlds, so it ends at any pause or change that would break it without keepwarm."""
    if inputs.parent is None:
        return Run()
    trace = inputs.parent.turn.trace
    has_paused = inputs.now - trace.started >= max(lifetime(message_markers(inputs.request)), SHORT)
    if has_paused or not (delta.keeps_the_head and trace.lifetime and trace.run_began):
        return Run()
    return Run(trace.run_began, (MESSAGES, trace.end if delta.edited_at is None else delta.edited_at, INSERTED))
