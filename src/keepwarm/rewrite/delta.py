"""What the client changed since the parent request. It is worked out once, for the planner and the ledger."""

from typing import NamedTuple

from keepwarm.api.markers import sent_markers
from keepwarm.api.request import Request
from keepwarm.rewrite.state import Parent, Spot

OUTLINED = 96  # the newest messages, which a trace keeps three bytes of each
_BYTES = 3


class Delta(NamedTuple):
    parameters: dict[str, str]  # of this request: what the cache depends on besides the prompt
    parameters_changed: bool = False
    tools_changed: bool = False
    system_changed: bool = False
    edited_at: int | None = None  # the first of the parent's messages that this request has in another form
    rebuilt_blocks: int | None = 0  # of the parent's last ones; None if the history changed further back

    @classmethod
    def of(cls, request: Request, parent: Parent | None) -> "Delta":
        parameters = _parameters(request)
        if parent is None:
            return cls(parameters)
        trace, rebuilt = parent.turn.trace, _rebuilt_blocks(request, parent)
        return cls(
            parameters,
            parameters_changed=parameters != parent.turn.state.parameters,
            tools_changed=trace.tools_form != request.tools.form,
            system_changed=trace.system_form != request.system.form,
            edited_at=_first_edit(request, parent, rebuilt),
            rebuilt_blocks=rebuilt,
        )

    @property
    def keeps_the_head(self) -> bool:
        return not (self.tools_changed or self.system_changed)

    @property
    def is_empty(self) -> bool:
        """The request is its parent with more messages."""
        return self.keeps_the_head and self.edited_at is None and not self.parameters_changed


def outline(request: Request) -> bytes:
    return request.outlines[max(0, request.end - OUTLINED) * _BYTES : request.end * _BYTES]


def _parameters(request: Request) -> dict[str, str]:
    markers = sent_markers(request)
    last = max(markers, default=None)
    scopes = {marker.scope for marker in markers if marker.scope}
    stated = {
        "model": request.model,
        "betas": ",".join(sorted(request.betas)),
        "markers": " ".join(["1h" if last.is_long else "5m", *sorted(scopes)]) if last else "",
        **request.cache_parameters(),
    }
    return {name: value for name, value in stated.items() if value}


def _holds(request: Request, spot: Spot) -> bool:
    return request.prefix_through(spot.message, spot.block) == spot.prefix >= 0  # -1 is a block that does not exist.


def _rebuilt_blocks(request: Request, parent: Parent) -> int | None:
    tail = parent.turn.trace.tail
    return next((count for count, spot in enumerate(tail) if _holds(request, spot)), None if tail else 0)


def _first_edit(request: Request, parent: Parent, rebuilt_blocks: int | None) -> int | None:
    """An edit before the outlined messages is taken to be at the very start."""
    trace = parent.turn.trace
    start = trace.end - len(trace.outline) // _BYTES
    now = request.outlines[start * _BYTES : trace.end * _BYTES]
    if now == trace.outline:
        return None if rebuilt_blocks == 0 else 0
    offsets = range(0, len(trace.outline), _BYTES)
    offset = next(at for at in offsets if now[at : at + _BYTES] != trace.outline[at : at + _BYTES])
    return start + offset // _BYTES if offset else 0
