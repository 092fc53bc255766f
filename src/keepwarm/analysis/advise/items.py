"""The result of `advise`. Every string in it may hold untrusted text."""

from typing import Any, Literal

from msgspec import Struct

from keepwarm.analysis.explain.report import Report, cost_of
from keepwarm.analysis.figures import dollars

# A smaller saving is within the error of the estimate, and is not worth anyone's time.
LEAST_SHARE = 0.03
_LEAST_SHARE_IF_NOTICED = 0.05  # A change to what the model sees has to be tested, too.
_TRIFLE = 0.001  # of the bill
LARGE_SHARE = 0.1  # A loss of this much of the bill is always accounted for.

# Where a saving comes from: all the requests were sent again with the change, some of them were, or none.
# An estimate may still use a rehearsal, to find what the settings leave of a loss.
Basis = Literal["rehearsal", "sample", "estimate", "sampled_estimate"]
_CAVEATS: dict[Basis, str] = {
    "rehearsal": "",
    "sample": ", going by a sample of the requests",
    "estimate": ", by an estimate that was not rehearsed",
    "sampled_estimate": ", by an estimate from a sample of the requests",
}


class Item(Struct, frozen=True, kw_only=True):
    """One thing to change."""

    kind: Literal["setting", "application"]
    code: str  # for programs; docs/advise.md lists them
    title: str  # what to do, in one sentence
    saves_usd: float = 0  # on the traffic that was read
    basis: Basis = "estimate"
    detail: str  # the evidence
    changes_what_the_model_sees: bool = False
    catch: str = ""  # what to know before doing it
    settings: dict[str, Any] = {}  # for keepwarm.toml
    needs_named_users: bool = False  # and the requests do not name them yet
    place: str = ""  # the line of the system prompt, or the message, that it is about
    diff: str = ""  # lines that begin with "- " or "+ "

    @property
    def caveat(self) -> str:
        """Goes after the figure."""
        return _CAVEATS[self.basis]

    @property
    def headline(self) -> str:
        saving = f" It would have saved about {dollars(self.saves_usd)}{self.caveat}." if self.saves_usd else ""
        return f"{self.title}{saving}{' It changes what the model sees.' * self.changes_what_the_model_sees}"


NAME_THE_USER = Item(
    kind="application",
    code="name_the_user",
    needs_named_users=True,
    title="Name the user in the keepwarm-user header.",
    detail="Without a name, keepwarm cannot tell one person's change from another person's request, so it has to give "
    "up the cache.",
)
KEEP_ALIVE = Item(
    kind="setting",
    code="keep_alive",
    title="Set keep_alive = true.",
    detail="",
    catch="keepwarm sends requests of its own to refresh idle conversations, and holds them in memory until then.",
    settings={"keep_alive": True},
)


class Advice(Struct, frozen=True, kw_only=True):
    saves_usd: float  # of all the settings together, which is what `--toml` promises
    application_saves_usd: float  # of the changes in the application, on top of that
    advice: list[Item]  # the largest saving first
    requests: int
    cost_usd: float | None
    rehearsed_requests: int  # how many of the requests the settings were tried on
    lost_usd: float = 0  # to all misses
    two_markers_usd: float | None = None  # Of what keepwarm saved or would save, two plain markers give this much.

    @classmethod
    def of(cls, items: list[Item], report: Report, rehearsed_requests: int, two_markers_usd: float | None) -> "Advice":
        return cls(
            saves_usd=sum((item.saves_usd for item in items if item.kind == "setting"), 0.0),
            application_saves_usd=sum((item.saves_usd for item in items if item.kind == "application"), 0.0),
            advice=sorted(items, key=lambda item: -item.saves_usd),
            requests=report.requests,
            cost_usd=report.cost_usd,
            rehearsed_requests=rehearsed_requests,
            lost_usd=cost_of(report.misses),
            two_markers_usd=two_markers_usd,
        )

    @property
    def settings(self) -> dict[str, Any]:
        """All that is advised. Lists of patterns are joined."""
        merged: dict[str, Any] = {}
        for name, value in (pair for item in self.advice if item.kind == "setting" for pair in item.settings.items()):
            merged[name] = tuple(dict.fromkeys((*merged.get(name, ()), *value))) if isinstance(value, tuple) else value
        return merged

    @property
    def first(self) -> Item | None:
        return self.advice[0] if self.advice else None

    @property
    def why_none(self) -> str:
        """What to say in place of an empty list."""
        if self.lost_usd > LARGE_SHARE * (self.cost_usd or 0):
            return (
                f"Misses cost {dollars(self.lost_usd)}, but there is no advice: those that matter were in the holdout, "
                "are already mended, or cost less than avoiding them would have."
            )
        return "Nothing to change: no setting or change that keepwarm knows would save a noticeable part of this bill."

    @property
    def two_markers_note(self) -> str:
        if self.two_markers_usd is None:
            return ""
        is_a_trifle = self.two_markers_usd < _TRIFLE * (self.cost_usd or 0)
        return (
            "Without keepwarm, two plain markers (one on the system prompt, and a top-level cache_control) would give "
            f"{'none' if is_a_trifle else f'about {dollars(self.two_markers_usd)}'} of keepwarm's saving."
        )


def setting(title: str, detail: str, catch: str = "", **settings: object) -> Item:
    """A catch is what changes for the model."""
    return Item(
        kind="setting",
        code=[*settings][-1],
        title=title,
        detail=detail,
        catch=catch,
        changes_what_the_model_sees=bool(catch),
        settings=settings,
    )


def is_worthwhile(item: Item, report: Report) -> bool:
    share = _LEAST_SHARE_IF_NOTICED if item.changes_what_the_model_sees else LEAST_SHARE
    return item.saves_usd > share * (report.cost_usd or 0) > 0
