"""Whose habits an application without a label borrows, until it has shown its own.

Where each user has a prompt of their own, every user looks like a small application. Its peers are the small
applications most like it. An id begins with what they have in common, so the ledger shows who they are.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from keepwarm.cost.visits import Visit

ENOUGH_REQUESTS = 20  # for an application, or a group of peers, to go by its own
_MANY_CONVERSATIONS = 8  # An application with so many is not one user's.
_FEWEST_PEERS = 4  # One long conversation says less than the whole account.
_ID_BITS, _PART_BITS = 63, 14

Group = tuple[int, int]  # how many parts of their ids the peers share, and those parts


def application_id(tools: int, first_words: int, head: int) -> int:
    """From keyed hashes of its tools, of the first words of its prompt, and of all that tells it from others."""
    rest = _ID_BITS - 2 * _PART_BITS
    return (_front(tools, 1) << _PART_BITS | _front(first_words, 1)) << rest | head % (1 << rest)


def groups_of(app: int) -> list[Group]:
    """The closest first: the same tools and first words, the same tools, and any small application."""
    return [(parts, _front(app, parts)) for parts in (2, 1, 0)]


def by_group(visits: Sequence[Visit]) -> dict[Group, list[Visit]]:
    """The groups that show enough, each in the order of `visits`."""
    conversations = Counter(app for app, _ in {(visit.app, visit.conversation) for visit in visits})
    small = {app: groups_of(app) for app, count in conversations.items() if count < _MANY_CONVERSATIONS}
    found = defaultdict[Group, list[Visit]](list)
    for visit in visits:
        for group in small.get(visit.app, ()):
            found[group].append(visit)
    return {group: some for group, some in found.items() if _has_enough(some)}


def _has_enough(visits: Sequence[Visit]) -> bool:
    return len(visits) >= ENOUGH_REQUESTS and len({visit.app for visit in visits}) >= _FEWEST_PEERS


def _front(number: int, parts: int) -> int:
    return number >> _ID_BITS - parts * _PART_BITS
