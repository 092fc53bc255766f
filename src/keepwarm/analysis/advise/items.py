"""The result of `advise`. Every string in it may hold untrusted text."""

from typing import Any, Literal

from msgspec import Struct

from keepwarm.analysis.explain.report import Report
from keepwarm.analysis.figures import dollars

# A smaller saving is within the error of the estimate, and is not worth anyone's time.
_WORTHWHILE_SHARE = 0.03


class Item(Struct, frozen=True, kw_only=True):
    """One thing to change."""

    kind: Literal["setting", "application"]
    title: str  # what to do, in one sentence
    saves_usd: float = 0  # on the traffic that was read
    detail: str  # the evidence
    changes_what_the_model_sees: bool = False
    catch: str = ""  # what to know before doing it
    settings: dict[str, Any] = {}  # for keepwarm.toml
    diff: str = ""  # lines that begin with "- " or "+ "

    @property
    def headline(self) -> str:
        saving = f" It would have saved about {dollars(self.saves_usd)}." if self.saves_usd else ""
        return f"{self.title}{saving}{' It changes what the model sees.' * self.changes_what_the_model_sees}"


class Advice(Struct, frozen=True, kw_only=True):
    saves_usd: float  # of all the settings together, which is what `--toml` promises
    application_saves_usd: float  # of the changes in the application, on top of that
    advice: list[Item]  # the largest saving first
    requests: int
    cost_usd: float | None
    rehearsed_requests: int  # how many of the requests the settings were tried on

    @classmethod
    def of(cls, items: list[Item], report: Report, rehearsed_requests: int = 0) -> "Advice":
        return cls(
            saves_usd=sum((item.saves_usd for item in items if item.kind == "setting"), 0.0),
            application_saves_usd=sum((item.saves_usd for item in items if item.kind == "application"), 0.0),
            advice=sorted(items, key=lambda item: -item.saves_usd),
            requests=report.requests,
            cost_usd=report.cost_usd,
            rehearsed_requests=rehearsed_requests,
        )

    @property
    def first(self) -> Item | None:
        return self.advice[0] if self.advice else None


def is_worthwhile(saves_usd: float, report: Report) -> bool:
    return saves_usd > _WORTHWHILE_SHARE * (report.cost_usd or 0) > 0
