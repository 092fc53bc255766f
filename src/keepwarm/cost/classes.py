"""Sorting the text of a request into classes, so that what happened to like text can say what will happen to this.

A request is a run of stretches. Those that were sent before are known by how often, and by whom. The new ones are known
by where they stand, which is what tells a lasting turn from a reminder, or a growing history from the page after it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from msgspec import Struct

# Why a request has new text: it begins a conversation, goes on with one, changes what was sent, or stands aside.
Occasion = Literal["first", "second", "later", "edit", "aside"]
# What to expect with no evidence. The client's own marker is a belief of its own, since it may know better than most.
Belief = Literal["marked", "likely", "unlikely"]


class New(Struct, frozen=True, array_like=True, tag=0, gc=False):
    """Text that nobody has sent behind the same prefix."""

    in_head: bool
    occasion: Occasion
    order: int  # how many new stretches come before it, up to LAST_ORDER
    is_last: bool  # of the head, or of the messages
    belief: Belief

    @property
    def is_shared(self) -> bool:
        return False


class Seen(Struct, frozen=True, array_like=True, tag=1, gc=False):
    """Text that has been sent before."""

    in_head: bool
    is_shared: bool  # by more than one conversation
    is_frequent: bool  # It was sent at least twice before.


PrefixClass = New | Seen


def after_a_return(before: PrefixClass, *, by_another: bool = False) -> Seen:
    """The class of a stretch when it is next sent."""
    return Seen(before.in_head, before.is_shared or by_another, isinstance(before, Seen))


class Stretch(Struct, frozen=True, array_like=True, gc=False):
    """The prompt from one size to another, in estimated tokens."""

    kind: PrefixClass
    start: int
    end: int

    @property
    def tokens(self) -> int:
        return self.end - self.start


def between(stretches: Iterable[Stretch], start: int, end: int) -> Iterator[Stretch]:
    for stretch in stretches:
        if stretch.start < end and start < stretch.end:
            yield Stretch(stretch.kind, max(stretch.start, start), min(stretch.end, end))


def joined(stretches: Sequence[Stretch]) -> tuple[Stretch, ...]:
    """With neighbours of one class made one."""
    result: list[Stretch] = []
    for stretch in stretches:
        if result and result[-1].kind == stretch.kind:
            result[-1] = Stretch(stretch.kind, result[-1].start, stretch.end)
        elif stretch.tokens > 0:
            result.append(stretch)
    return tuple(result)
