"""The words in which changes and decisions are stored."""

from typing import Literal, NamedTuple, get_args

Action = Literal["allow", "hold", "deny"]  # from the mildest to the strictest
# `declare` is being there from the start; the others happen later. `write` is a read-only tool that starts to write.
Kind = Literal["declare", "add", "description", "schema", "write"]

KINDS: tuple[Kind, ...] = get_args(Kind)
WITHDRAWN = ("rejected", "rolled back")
RENEW_SECONDS = 43_200  # how often retention is told that something unchanged is still in use


class Decision(NamedTuple):
    """What an operator decided about one definition."""

    verdict: Literal["approved", "rejected", "rolled back"]
    may_write: bool = False

    @property
    def withdraws(self) -> bool:
        return self.verdict != "approved"
