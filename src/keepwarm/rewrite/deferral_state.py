"""What keepwarm remembers of a conversation whose tools it defers. These are stored by position: only append fields."""

from msgspec import Struct

# A place in an assistant turn: how many thinking, text and other blocks of the client's come before it. They are
# counted apart, so that the place can still be found once a client has dropped its thinking or joined its text.
Place = tuple[int, ...]


class Hidden(Struct, frozen=True, array_like=True):
    """A search call or its result, which the client never sees."""

    place: Place
    source: bytes
    call: str  # the id of the call
    found: tuple[str, ...] | None = None  # None for the call itself


class Catalogue(Struct, frozen=True, array_like=True):
    """What was settled when deferral began."""

    patterns: tuple[str, ...]  # of the names that are deferred
    search_tool: bytes
    listing: str  # the first block of the system prompt
    listed: tuple[str, ...]  # the names that it stands for


class Searches(Struct, frozen=True, array_like=True):
    """The hidden blocks of the assistant turn that starts with the client's message `at`."""

    at: int
    prefix: int  # of the client's messages before it
    mark: int  # the id of a call in that turn, or else its text
    blocks: tuple[Hidden, ...]


class Notice(Struct, frozen=True, array_like=True):
    """Text that closes the client's user message `at`."""

    at: int
    prefix: int  # of the client's messages up to and including that one
    anchor: bytes  # its digest
    text: str
    is_in_result: bool
    arrived: tuple[str, ...]
    left: tuple[str, ...]


class Deferral(Struct, frozen=True, array_like=True):
    catalogue: Catalogue
    loaded: tuple[str, ...] = ()  # names that match a pattern and are loaded all the same
    searches: tuple[Searches, ...] = ()
    notices: tuple[Notice, ...] = ()

    @property
    def size(self) -> int:
        """Roughly, in memory."""
        hidden = sum(300 + len(block.source) for turn in self.searches for block in turn.blocks)
        told = sum(len(notice.text) + 80 * len(notice.arrived + notice.left) for notice in self.notices)
        return len(self.catalogue.listing) + 80 * len(self.catalogue.listed) + hidden + told
