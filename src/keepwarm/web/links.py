"""The addresses of the live pages. Each keeps the filters that are in force."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, replace
from urllib.parse import urlencode

from keepwarm.web.sorting import Sorting
from keepwarm.web.timeline import PAGE, Timeline


@dataclass(frozen=True)
class Links:
    current: str  # the view
    filters: Mapping[str, str]
    sorting: Sorting
    search: str = ""
    at_hand: Container[int] = ()

    def on_page(self, timeline: Timeline) -> "Links":
        """A link to a request that this page has does not load it again."""
        return replace(self, at_hand=timeline.drawn)

    def view(self, name: str, **query: object) -> str:
        query = {key: value for key, value in {**self.filters, **query}.items() if value}
        return ("/" if name == "overview" else f"/{name}") + (f"?{urlencode(query)}" if query else "")

    def here(self, **query: object) -> str:
        """This page, with its order and its search."""
        return self.view(self.current, **{"order": self.sorting.text, "search": self.search} | query)

    def sorted_by(self, key: str) -> str:
        return self.here(order=self.sorting.after_a_click_on(key).text)

    def narrowed(self, name: str, value: str) -> str:
        """The overview, for one value of a label, or without a name for one model."""
        labels = ",".join(filter(None, [self.filters.get("label"), f"{name}={value}"]))
        return self.view("overview", label=labels) if name else self.view("overview", model=value)

    def of_arm(self, arm: str) -> str:
        return self.view("overview", arm=arm)

    def period(self, first: str, last: str) -> str:
        return self.view("overview", **{"from": first, "to": last})

    def misses(self, arm: str, cause: str) -> str:
        return self.view("misses", arm=arm, cause=cause)

    def without(self, name: str) -> str:
        """This page, with one filter taken off."""
        return self.here(**{name: ""})

    def version(self, digest: str, app: str | None = None) -> str:
        return self.view("tool", digest=digest, app=app)

    def conversation(self, conversation: str, request: int | None = None) -> str:
        if request is None:
            return self.view("conversation", id=conversation)
        if request in self.at_hand:
            return f"#r-{request}"
        return self.view("conversation", id=conversation, page=request // PAGE + 1) + f"#r-{request}"
