"""What each page of the live dashboard shows."""

import math
import time
from collections.abc import Container, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple, get_args
from urllib.parse import urlencode

from keepwarm.analysis.advise import Advice
from keepwarm.analysis.explain.ledger import explain_conversation
from keepwarm.analysis.explain.report import Notice
from keepwarm.analysis.figures import money_format
from keepwarm.analysis.spend.bookkeeper import Bookkeeper
from keepwarm.analysis.spend.usage import caveats
from keepwarm.analysis.tool_decisions import proposal_of
from keepwarm.analysis.tool_history import read_history
from keepwarm.api.limits import DAY_SECONDS
from keepwarm.errors import KeepwarmError, StoreError
from keepwarm.labels import stored_labels
from keepwarm.settings import Settings
from keepwarm.store import queries, spending, versions
from keepwarm.store.ledger import Ledger
from keepwarm.store.spending import Order, Selection
from keepwarm.text import printable
from keepwarm.web import filters
from keepwarm.web.chart import HOUR_SECONDS, Chart
from keepwarm.web.html import render
from keepwarm.web.jobs import Adviser, Job, Measured, Measurer
from keepwarm.web.misses import Misses, ShownMiss
from keepwarm.web.overview import EXAMPLES, Overview
from keepwarm.web.timeline import PAGE, Timeline, Timelines

PATIENCE_SECONDS = 0.5
_ADVICE_SECONDS, _SMALL_LEDGER = 10, 20_000  # Only a small ledger's first page waits for the advice.
_LISTED, _MISSES = 100, 100  # on one page
_HOURLY_DAYS, _HOURLY_REQUESTS = 3, 100_000  # Hours are summed from the requests themselves.
_CHECKED, _CHECKED_ROWS = 10, 200  # The newest conversations are checked for warnings, by their first requests.
_SUGGESTED = 200  # labels or models in the filter's lists
_NOT_FOR_THE_PILOT = ("arm", "cause")


class Visit(NamedTuple):
    """Who asks for a page. Without an operator, it has no forms that decide."""

    operator: str = ""
    csrf_field: str = ""  # HTML
    messages: Sequence[Sequence[str]] = ()  # on what they have just done: the tone and the text of each


_ANONYMOUS = Visit()


class _Links:
    def __init__(self, kept: Mapping[str, str], at_hand: Container[int] = ()) -> None:
        self._kept, self._at_hand = kept, at_hand

    def on_page(self, timeline: Timeline) -> "_Links":
        """A link to a request that this page has does not load it again."""
        return _Links(self._kept, timeline.drawn)

    def view(self, name: str, **query: object) -> str:
        """With the filters that are in force."""
        query = {key: value for key, value in {**self._kept, **query}.items() if value}
        return ("/" if name == "overview" else f"/{name}") + (f"?{urlencode(query)}" if query else "")

    def narrowed(self, name: str, value: str) -> str:
        """The overview, for one value of a label, or without a name for one model."""
        labels = ",".join(filter(None, [self._kept.get("label"), f"{name}={value}"]))
        return self.view("overview", label=labels) if name else self.view("overview", model=value)

    def days(self, first: str, last: str) -> str:
        return self.view("overview", **{"from": first, "to": last})

    def misses(self, arm: str, cause: str) -> str:
        return self.view("misses", arm=arm, cause=cause)

    def version(self, digest: str, app: str | None = None) -> str:
        return self.view("tool", digest=digest, app=app)

    def conversation(self, conversation: str, request: int | None = None) -> str:
        if request is None:
            return self.view("conversation", id=conversation)
        if request in self._at_hand:
            return f"#r-{request}"
        return self.view("conversation", id=conversation, page=request // PAGE + 1) + f"#r-{request}"


class Pages:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._ledger, self._database, self._profiles = ledger, ledger.database, settings.profiles
        self._bookkeeper = Bookkeeper(ledger, settings.profiles)
        self._misses = Misses(ledger, settings.profiles)
        self._counting = Job(self._bookkeeper.catch_up)
        self._advising = lru_cache(8)(lambda labels: Adviser(ledger, settings, dict(labels)))
        self._measuring = lru_cache(4)(lambda given: Job(Measurer(ledger, filters.selection_of(dict(given)))))

    def page(self, path: str, query: Mapping[str, str], visit: Visit = _ANONYMOUS) -> tuple[int, str]:
        view, given = path.removeprefix("/") or "overview", filters.given(query)
        try:
            return 200, self._render(view, given, self._values(view, query, given) | {"visit": visit})
        except KeepwarmError as error:
            status = 503 if isinstance(error, StoreError) else 400 if isinstance(error, filters.BadFilter) else 404
            return status, self._render("problem", {}, {"problem": str(error), "visit": visit})

    def _render(self, view: str, given: dict[str, str], values: dict[str, Any]) -> str:
        values = {"waiting": "", "notes": [], "taken": time.time(), "choices": None} | values
        return render("live.html", view=view, links=_Links(given), given=given, store=self._database.name, **values)

    def _values(self, view: str, query: Mapping[str, str], given: dict[str, str]) -> dict[str, Any]:
        number, selection = query.get("page", ""), filters.selection_of(given)
        page = max(1, int(number)) if number.isdecimal() and len(number) < 8 else 1
        match view:
            case "overview":
                return self._counted() | self._overview(selection)
            case "conversations":
                return self._counted() | self._conversations(selection, query, page)
            case "misses":
                return self._counted() | self._all_misses(selection, page)
            case "conversation":
                return self._conversation(printable(query.get("id", "")), page)
            case "tools":
                return self._measured(given) | {"history": read_history(self._database)}
            case "tool":
                proposal = proposal_of(self._database, query.get("digest", ""), printable(query.get("app", "")))
                return {
                    "proposal": proposal,
                    "siblings": versions.versions(self._database, proposal.name, proposal.app),
                }
            case "pilot":
                return self._measured(given)
        raise KeepwarmError("There is no such page.")

    def _counted(self) -> dict[str, Any]:
        """Brings the totals up to date, or says how far behind they are."""
        last = queries.id_range(self._database)[1]
        self._counting.latest(PATIENCE_SECONDS)
        values: dict[str, Any] = {"choices": self._choices()}
        if self._counting.problem:
            values["notes"] = [f"The newest requests may be missing. {self._counting.problem}"]
        elif backlog := self._bookkeeper.backlog(last):
            values["waiting"] = f"Still adding up to {backlog:,} requests to the totals. The figures are not complete."
        return values

    def _choices(self) -> dict[str, list[str]]:
        models, arms, causes, label_sets = spending.choices(self._database, _SUGGESTED)
        labels = {f"{name}={value}" for each in label_sets for name, value in stored_labels(each).items()}
        return {"label": sorted(labels)[:_SUGGESTED], "model": models, "arm": arms, "cause": causes}

    def _overview(self, selection: Selection) -> dict[str, Any]:
        def examples(arm: str, cause: str) -> list[ShownMiss]:
            return self._dearest(selection._replace(arm=arm, cause=cause), EXAMPLES)

        cells = spending.daily(self._database, selection, ("labels", "model", "arm", "cause"))
        overview = Overview.of(cells, self._chart(selection), examples)
        return {
            "overview": overview,
            "worst": spending.spenders(self._database, selection, spending.worst(self._database, selection, 5)),
            "caveats": caveats(overview.total),
            "warnings": self._warnings(selection),
            # The template asks for it last, since a thread at work slows the rest.
            "get_advice": partial(self._advice, selection),
        }

    def _advice(self, selection: Selection) -> tuple[Advice | None, str]:
        first, last = queries.id_range(self._database)
        adviser: Adviser = self._advising(tuple(sorted(selection.labels.items())))
        return adviser.latest(_ADVICE_SECONDS if last - first < _SMALL_LEDGER else 0)

    def _chart(self, selection: Selection) -> Chart | None:
        days = [(kind.day, sums) for kind, sums in spending.daily(self._database, selection, ("day",))]
        requests = sum(sums.requests for _, sums in days)
        if days and max(days)[0] - min(days)[0] < _HOURLY_DAYS and requests <= _HOURLY_REQUESTS:
            hours = spending.hourly(self._database, selection, min(days)[0] * DAY_SECONDS)
            if sum(sums.requests for _, sums in hours) >= requests:  # None has been forgotten.
                return Chart.of(hours, HOUR_SECONDS)
        return Chart.of(days)

    def _warnings(self, selection: Selection) -> list[Notice]:
        found: dict[tuple[str, str], Notice] = {}
        for name in spending.newest(self._database, selection, _CHECKED):
            if rows := queries.first_rows_of(self._ledger, name, _CHECKED_ROWS):
                warnings = explain_conversation(rows, self._ledger, self._profiles).warnings
                found |= {(each.kind, each.detail): each for each in warnings}
        return [*found.values()]

    def _dearest(self, selection: Selection, limit: int, offset: int = 0) -> list[ShownMiss]:
        return self._misses.of_requests(spending.dearest_misses(self._database, selection, limit, offset))

    def _conversations(self, selection: Selection, query: Mapping[str, str], page: int) -> dict[str, Any]:
        search = query.get("search", "").strip()
        order: Order = next((each for each in get_args(Order) if each == query.get("order")), "lost")
        selection, words = filters.searched(selection, search)
        count, listed = spending.conversations(self._database, selection, words, order, _LISTED, (page - 1) * _LISTED)
        usd = money_format(max([0, *(each.sums.cost_usd for each in listed)]))
        paging = {"page": page, "pages": math.ceil(count / _LISTED), "count": count}
        return {"listed": listed, "usd": usd, "order": order, "search": search, **paging}

    def _all_misses(self, selection: Selection, page: int) -> dict[str, Any]:
        count, shown = (
            spending.misses_kept(self._database, selection),
            self._dearest(selection, _MISSES, (page - 1) * _MISSES),
        )
        gone = sum(sums.misses for _, sums in spending.daily(self._database, selection, ())) - count
        usd = money_format(max([0, *(each.miss.cost_usd or 0 for each in shown)]))
        return {
            "shown": shown,
            "usd": usd,
            "gone": gone,
            "page": page,
            "pages": math.ceil(count / _MISSES),
            "count": count,
        }

    def _conversation(self, name: str, page: int) -> dict[str, Any]:
        if not (rows := queries.rows_of(self._ledger, name)):
            raise KeepwarmError("No conversation has that id. It may have been forgotten, or have expired.")
        conversation = explain_conversation(rows, self._ledger, self._profiles)
        numbers = range(len(conversation.steps))
        pages = math.ceil(len(numbers) / PAGE)
        page = max(1, min(page, pages))
        timeline = Timelines(self._ledger, self._profiles).of(
            conversation, numbers[(page - 1) * PAGE : page * PAGE], rows
        )
        return {"timeline": timeline, "page": page, "pages": pages}

    def _measured(self, given: dict[str, str]) -> dict[str, Any]:
        job: Job[Measured] = self._measuring(tuple(pair for pair in given.items() if pair[0] not in _NOT_FOR_THE_PILOT))
        measured = job.latest(PATIENCE_SECONDS)
        if job.problem:
            raise StoreError(job.problem)
        choices = {name: values for name, values in self._choices().items() if name not in _NOT_FOR_THE_PILOT}
        state = {"taken": measured.taken} if measured else {"waiting": "Still reading the ledger for the measures."}
        return {"measured": measured, "choices": choices, **state}
