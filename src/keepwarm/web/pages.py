"""What each page of the live dashboard shows."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

from keepwarm.analysis.advise import Advice
from keepwarm.analysis.explain.ledger import explain_conversation
from keepwarm.analysis.explain.report import Notice
from keepwarm.analysis.figures import money_format
from keepwarm.analysis.spend.bookkeeper import Bookkeeper
from keepwarm.analysis.spend.usage import caveats, totals_between
from keepwarm.analysis.tool_calls import ledger_conversations, newest_calls
from keepwarm.analysis.tool_decisions import proposal_of
from keepwarm.analysis.tool_history import read_history
from keepwarm.api.limits import DAY_SECONDS
from keepwarm.errors import KeepwarmError, StoreError
from keepwarm.labels import stored_labels
from keepwarm.settings import Settings
from keepwarm.store import queries, spending, versions
from keepwarm.store.ledger import Ledger
from keepwarm.store.spending import Order, Selection
from keepwarm.store.totals import Sums
from keepwarm.text import printable
from keepwarm.web import filters
from keepwarm.web.chart import HOUR_SECONDS, MINUTE_SECONDS, Chart, extent
from keepwarm.web.html import render
from keepwarm.web.jobs import Adviser, Job, Measured, Measurer, is_sampled
from keepwarm.web.links import Links
from keepwarm.web.misses import Misses, ShownMiss
from keepwarm.web.overview import EXAMPLES, Cells, Overview, summed
from keepwarm.web.sorting import Sorting
from keepwarm.web.timeline import PAGE, Timelines

PATIENCE_SECONDS = 0.5
_ADVICE_SECONDS = 20  # how long the reload that fetches the advice waits for it
_SMALL_LEDGER = 2000  # rows. On a larger one, the advice would not be ready within the patience.
_LISTED, _MISSES, _CALLS = 100, 200, 10  # on one page
_FEW_COLUMNS = 3  # A chart with no more than this is drawn by a shorter period.
_MOST_SUMMED = 100_000  # requests. Hours and minutes have no totals, so they are summed from the requests.
_CHECKED, _CHECKED_ROWS = 10, 200  # The newest conversations are checked for warnings, by their first requests.
_SUGGESTED = 200  # labels or models in the filter's lists
_NOT_FOR_THE_PILOT = ("arm", "cause")
_REMEASURED_SECONDS = 600  # A period that moves with the clock has to be read afresh, so it moves in such steps.
_FILTERED = ("overview", "misses", "conversations", "tools", "calls", "pilot")


class Visit(NamedTuple):
    """Who asks for a page. Without an operator, it has no forms that decide."""

    operator: str = ""
    csrf_field: str = ""  # HTML
    messages: Sequence[Sequence[str]] = ()  # on what they have just done: the tone and the text of each


_ANONYMOUS = Visit()


class Advised(NamedTuple):
    advice: Advice | None  # None while it is worked out
    problem: str
    is_a_sample: bool  # The ledger has rows, older or newer, that were not read for it.


class Pages:
    def __init__(
        self, ledger: Ledger, settings: Settings, config: Path | None = None, clock: Callable[[], float] = time.time
    ) -> None:
        """`config` is the file that the settings came from, if any."""
        self._ledger, self._database, self._profiles = ledger, ledger.database, settings.profiles
        self._config, self._clock = config and config.absolute(), clock
        self._bookkeeper = Bookkeeper(ledger, settings.profiles)
        self._misses = Misses(ledger, settings.profiles)
        self._counting = Job(self._bookkeeper.catch_up)
        self._advising = lru_cache(8)(lambda labels: Adviser(ledger, settings, dict(labels)))
        self._measuring = lru_cache(4)(
            lambda given, _: Job(Measurer(ledger, filters.selection_of(dict(given), clock())))
        )

    def page(self, path: str, query: Mapping[str, str], visit: Visit = _ANONYMOUS) -> tuple[int, str]:
        view, given = path.removeprefix("/") or "overview", filters.given(query)
        links = Links(view, given, _sorting(view, query), printable(query.get("search", "").strip()))
        shared = {"view": view, "links": links, "given": given, "visit": visit, "store": self._database.name}
        shared |= {"waiting": "", "notes": [], "taken": self._clock(), "choices": None, "problem": ""}
        try:
            try:
                values = self._values(view, query, links)
            finally:  # A bad filter is shown in its form, to be corrected there.
                shared["choices"] = self._choices() if view in _FILTERED else None
            return 200, render("live.html", **shared | values)
        except KeepwarmError as error:
            status = 503 if isinstance(error, StoreError) else 400 if isinstance(error, filters.BadFilter) else 404
            return status, render("live.html", **shared | {"problem": str(error)})

    def _values(self, view: str, query: Mapping[str, str], links: Links) -> dict[str, Any]:
        number, selection = query.get("page", ""), filters.selection_of(links.filters, self._clock())
        page = max(1, int(number)) if number.isdecimal() and len(number) < 12 else 1
        values = {"period": filters.period_of(links.filters), "asked_page": page}
        match view:
            case "overview":
                return values | self._counted() | self._overview(selection, awaits_advice="wait" in query)
            case "conversations":
                return values | self._counted() | self._conversations(selection, links, page)
            case "misses":
                return values | self._counted() | self._all_misses(selection, page)
            case "conversation":
                return values | self._conversation(query.get("id", ""), page)
            case "tools":
                return values | self._tools(selection) | self._measured(links.filters)
            case "calls":
                return values | self._failed_calls(selection, _LISTED * 10)
            case "tool":
                proposal = proposal_of(self._database, query.get("digest", ""), printable(query.get("app", "")))
                siblings = versions.versions(self._database, proposal.name, proposal.app)
                return {"proposal": proposal, "siblings": siblings}
            case "pilot":
                return values | self._measured(links.filters)
        raise KeepwarmError("There is no such page.")

    def _counted(self) -> dict[str, Any]:
        """Brings the totals up to date, or says how far behind they are."""
        last = queries.id_range(self._database)[1]
        self._counting.latest(PATIENCE_SECONDS)
        if self._counting.problem:
            return {"notes": [f"The newest requests may be missing. {self._counting.problem}"]}
        if backlog := self._bookkeeper.backlog(last):
            return {"waiting": f"Still adding up to {backlog:,} requests to the totals. The figures are not complete."}
        return {}

    def _choices(self) -> dict[str, list[str]]:
        models, arms, causes, label_sets = spending.choices(self._database, _SUGGESTED)
        labels = {f"{name}={value}" for each in label_sets for name, value in stored_labels(each).items()}
        return {"label": sorted(labels)[:_SUGGESTED], "model": models, "arm": arms, "cause": causes}

    def _totals(self, selection: Selection, *fields: str) -> tuple[Cells, list[str]]:
        return totals_between(self._database, selection, fields, selection.since, selection.until)

    def _overview(self, selection: Selection, *, awaits_advice: bool) -> dict[str, Any]:
        def examples(arm: str, cause: str) -> list[ShownMiss]:
            return self._dearest(selection._replace(arm=arm, cause=cause), EXAMPLES)

        cells, gaps = self._totals(selection, "labels", "model", "arm", "cause")
        overview = Overview.of(cells, self._chart(selection), examples)
        return {
            "overview": overview,
            "worst": spending.spenders(self._database, selection, spending.worst(self._database, selection, 5)),
            "caveats": gaps + caveats(overview.total),
            "warnings": self._warnings(selection),
            "held": len(versions.held(self._database, selection.labels.get("app", ""))),
            "config": self._config,
            # The template asks for it last, since a thread at work slows the rest.
            "get_advice": partial(self._advice, selection, awaits_advice),
        }

    def _advice(self, selection: Selection, is_awaited: bool) -> Advised:
        first, last = queries.id_range(self._database)
        adviser: Adviser = self._advising(tuple(sorted(selection.labels.items())))
        patience = _ADVICE_SECONDS if is_awaited else PATIENCE_SECONDS if last - first < _SMALL_LEDGER else 0
        advice, problem = adviser.latest(patience)
        return Advised(advice, problem, is_a_sample=is_sampled(self._database) or adviser.newest_row < last)

    def _chart(self, selection: Selection) -> Chart | None:
        """By day. A few days are shown by the hour, and a few hours by the minute."""
        timed = [(kind.day, sums) for kind, sums in self._totals(selection, "day")[0]]
        requests = sum(sums.requests for _, sums in timed)
        seconds, ends = DAY_SECONDS, filters.ends_of(selection, self._clock())
        for shorter in (HOUR_SECONDS, MINUTE_SECONDS) if 0 < requests <= _MOST_SUMMED else ():
            first, last = extent(timed, seconds, ends)
            if last - first >= _FEW_COLUMNS:
                break
            finer = spending.by_period(self._database, selection, first * seconds, shorter)
            if sum(sums.requests for _, sums in finer) < requests:  # Some have been forgotten.
                break
            timed, seconds = finer, shorter
        return Chart.of(timed, seconds, ends)

    def _warnings(self, selection: Selection) -> list[Notice]:
        found: dict[tuple[str, str], Notice] = {}
        for name in spending.newest(self._database, selection, _CHECKED):
            if rows := queries.first_rows_of(self._ledger, name, _CHECKED_ROWS):
                warnings = explain_conversation(rows, self._ledger, self._profiles).warnings
                found |= {(each.kind, each.detail): each for each in warnings}
        return [*found.values()]

    def _dearest(self, selection: Selection, limit: int, offset: int = 0) -> list[ShownMiss]:
        return self._misses.of_requests(spending.dearest_misses(self._database, selection, limit, offset))

    def _conversations(self, selection: Selection, links: Links, page: int) -> dict[str, Any]:
        selection, words = filters.searched(selection, links.search)
        order: Order = next(each for each in get_args(Order) if each == links.sorting.key)
        read = partial(spending.conversations, self._database, selection, words, order, _LISTED)
        count, listed = read((page - 1) * _LISTED, reverse=links.sorting.is_reversed)
        paging = _paging(page, count, _LISTED)
        if paging["page"] != page:
            _, listed = read((paging["page"] - 1) * _LISTED, reverse=links.sorting.is_reversed)
        usd = money_format(max([0, *(each.sums.cost_usd for each in listed)]))
        divides_a_day = any(moment and moment % DAY_SECONDS for moment in (selection.since, selection.until))
        return {"listed": listed, "usd": usd, "divides_a_day": divides_a_day, **paging}

    def _all_misses(self, selection: Selection, page: int) -> dict[str, Any]:
        count = spending.misses_kept(self._database, selection)
        paging = _paging(page, count, _MISSES)
        shown = self._dearest(selection, _MISSES, (paging["page"] - 1) * _MISSES)
        causes = summed((kind.cause, sums) for kind, sums in self._totals(selection, "cause")[0] if kind.cause)
        total = Sums.of(causes.values())
        usd = money_format(total.lost_usd)
        return {"shown": shown, "causes": causes, "total": total, "usd": usd, "gone": total.misses - count, **paging}

    def _conversation(self, name: str, page: int) -> dict[str, Any]:
        """A toolbox's id, as in the history of tools, opens the ledger's conversation."""
        rows = queries.rows_of(self._ledger, ledger_conversations(self._database, name)[-1])
        conversation = explain_conversation(rows, self._ledger, self._profiles)
        paging = _paging(page, len(conversation.steps), PAGE)
        numbers = range(len(conversation.steps))[(paging["page"] - 1) * PAGE :][:PAGE]
        return {"timeline": Timelines(self._ledger, self._profiles).of(conversation, numbers, rows), **paging}

    def _tools(self, selection: Selection) -> dict[str, Any]:
        history = read_history(self._database, selection.labels.get("app", ""), selection.since, selection.until)
        has_other_filters = selection.model or selection.arm or selection.labels.keys() - {"app"}
        return {"history": history, "has_other_filters": has_other_filters} | self._failed_calls(selection, _CALLS)

    def _failed_calls(self, selection: Selection, most: int) -> dict[str, Any]:
        found = newest_calls(self._ledger, selection, most + 1, failed=True)
        return {"calls": found[:most], "has_more_calls": len(found) > most}

    def _measured(self, given: Mapping[str, str]) -> dict[str, Any]:
        step = self._clock() // _REMEASURED_SECONDS if filters.moves_with_the_clock(given) else 0
        followed = tuple(pair for pair in given.items() if pair[0] not in _NOT_FOR_THE_PILOT)
        job: Job[Measured] = self._measuring(followed, step)
        measured = job.latest(PATIENCE_SECONDS)
        if job.problem:
            raise StoreError(job.problem)
        state = {"taken": measured.taken} if measured else {"waiting": "Still reading the ledger for the measures."}
        return {"measured": measured, **state}


def _sorting(view: str, query: Mapping[str, str]) -> Sorting:
    sorting = Sorting.read(query.get("order", ""))
    if view == "conversations" and sorting.key not in get_args(Order):
        return Sorting("lost")
    return Sorting("lost") if view == "misses" and not sorting.key else sorting


def _paging(asked: int, count: int, size: int) -> dict[str, int]:
    """A page past the end gives the last."""
    pages = math.ceil(count / size)
    return {"page": max(1, min(asked, pages)), "pages": pages, "count": count}
