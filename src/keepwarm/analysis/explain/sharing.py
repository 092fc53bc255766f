"""What a conversation's first request paid for, though another conversation had just sent it."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct

from keepwarm.analysis.explain.differences import system_edit, tool_differences
from keepwarm.analysis.explain.misses import WORTH_A_MARKER, Finding, priced_miss
from keepwarm.analysis.explain.report import Miss
from keepwarm.api.bill import Bill
from keepwarm.api.codec import decode
from keepwarm.api.limits import LIFETIME_SECONDS
from keepwarm.api.profiles import Profile
from keepwarm.api.prompt import Reading, render
from keepwarm.api.sketch import common_share
from keepwarm.api.system import BOUNDARY
from keepwarm.api.tools import Tool
from keepwarm.rewrite.text_diff import shared_length

NEIGHBOURS = 24  # the requests just before, with which a first request is compared
_ESTIMATE_ERROR = 0.3  # Sizes are estimates, so a smaller shortfall may be no loss at all.
MOVE_THE_LINE = f"Move what differs to the end of the system prompt, after a {BOUNDARY} line, or into a message."
_SPLIT_THE_PROMPT = (
    f"Begin a new system block at the first line that differs, or put a {BOUNDARY} line there. keepwarm then marks "
    "the part before it. With reversible = false, keepwarm splits the prompt by itself."
)
_SPLIT_THE_MESSAGE = (
    "End a block where the shared text ends, and mark it or let keepwarm do so. With reversible = false, keepwarm "
    "splits a long block by itself."
)
_OWN_BLOCK = "Put what they share in a block of its own, ahead of all that differs."
_SAME_TOOLS = "Send every conversation the same definitions in the same order, and what is personal in a message."
MOSTLY, _RECURRENCES = 0.6, 3


class Opening(Struct, frozen=True):
    """The front of one request."""

    tools: tuple[Tool, ...]  # those that are loaded
    system: str
    age: float = 0  # seconds before the request that is being explained
    lifetime: int = 0
    was_being_written: bool = False  # It marked what the two share, and its response had not begun.
    sketch: bytes = b""  # of the messages of its conversation's first request
    seen_tokens: int = 0  # how much of its own front some earlier request had sent
    messages: int = 0  # how many it has


class _Overlap(NamedTuple):
    front: int  # tokens that both begin with, up to a place where a marker can go
    behind: int  # tokens that both have after that, which no marker can reach
    other: Opening


def may_have_shared(paid: Bill, profile: Profile) -> bool:
    """A quick test that clears most first requests."""
    return paid.first.prompt - paid.first.read >= _least(profile)


def unshared(
    own: Opening, others: Sequence[Opening], firsts: Sequence[Opening], paid: Bill, profile: Profile, forgiven: int
) -> Miss | None:
    """`others` are newest first. A front that only `forgiven` of them share is the price of learning that it recurs.

    `firsts` began the latest conversations, and show what text recurs.
    """
    warm = [other for other in others if other.age < max(other.lifetime, LIFETIME_SECONDS["5m"])]
    size = paid.first.prompt - head_tokens(own.tools, own.system, profile) if own.sketch else 0
    recurring = round(_recurring_share(own, firsts) * size)
    overlaps = [overlap for other in warm if (overlap := _overlap(own, other, size, recurring, profile))]
    if not overlaps:
        return None
    front, behind, other = max(overlaps, key=lambda each: (each.front + each.behind, each.other.was_being_written))
    usage = paid.first
    shared = min(front + behind, usage.prompt)
    lost = shared - usage.read
    if lost < max(_least(profile), _ESTIMATE_ERROR * shared):
        return None
    behind = min(lost, behind) if behind >= _ESTIMATE_ERROR * shared else 0
    if behind and lost - behind < _least(profile):
        behind = lost  # What lies in front is too short to be cached alone.
    is_learning = sum(each.front >= front for each in overlaps) <= forgiven
    if is_learning and not (behind or other.was_being_written):
        return None
    reaches_the_messages = front - head_tokens(own.tools, own.system, profile) >= _ESTIMATE_ERROR * lost
    miss = priced_miss(_finding(own, other, behind, reaches_the_messages), lost, paid, profile.model)
    miss.behind_tokens = behind
    return miss


def _least(profile: Profile) -> int:
    return max(WORTH_A_MARKER, profile.model.min_cacheable_tokens)


def _finding(own: Opening, other: Opening, behind: int, reaches_the_messages: bool) -> Finding:
    if found := tool_differences(other.tools, own.tools):
        detail = f"against another conversation, {found[0].detail}"
        return Finding("prefix_not_shared", detail, found[0].diff, fix=_SAME_TOOLS, topic="tools_differ")
    if own.system != other.system:
        edit, fix = system_edit(other.system, own.system), MOVE_THE_LINE if behind else _SPLIT_THE_PROMPT
        detail = f"system {edit.name or 'text'} differs between conversations that otherwise share the prompt"
        return Finding("prefix_not_shared", detail, edit.diff, edit.name, fix=fix, topic="system_differs")
    if other.was_being_written and not behind:
        return Finding("simultaneous_write", "another request was still writing the same prefix")
    place = "message 0" if own.messages == 1 else f"one of the first {own.messages} messages"
    if behind:
        detail = f"{place} differs between conversations, ahead of text that they share"
        return Finding("prefix_not_shared", detail, name=place, fix=_OWN_BLOCK, topic="messages_differ")
    if reaches_the_messages:
        detail = f"{place} begins as another conversation's did, but no entry ends where they part"
        return Finding("prefix_not_shared", detail, name=place, fix=_SPLIT_THE_MESSAGE, topic="messages_shared")
    return Finding("prefix_not_shared", "another conversation began in the same way, but left no entry there")


def _overlap(own: Opening, other: Opening, message_tokens: int, recurring: int, profile: Profile) -> _Overlap | None:
    """None for a request with other tools, which is another application's."""
    same_tools = own.tools == other.tools
    if not same_tools and {tool.name for tool in own.tools} != {tool.name for tool in other.tools}:
        return None
    tokens = text_tokens(own.system, profile)
    front, behind = (tokens * length // max(1, len(own.system)) for length in _shared_text(own.system, other.system))
    if not same_tools:
        common = {tool.digest for tool in other.tools}
        tools = tool_tokens(tuple(tool.definition for tool in own.tools if tool.digest in common), profile)
        return _Overlap(0, tools + front + behind, other)
    tools = tool_tokens(tuple(tool.definition for tool in own.tools), profile)
    # Some request has sent this much of the messages before, and the sketches show whether it was this one.
    in_front = max(0, own.seen_tokens - tools - tokens) if own.system == other.system else 0
    if 2 * common_share(own.sketch, other.sketch) * message_tokens < in_front:
        in_front = 0
    if recurring - in_front >= WORTH_A_MARKER and _has_mostly_the_same(own, other):
        behind += recurring - in_front
    return _Overlap(tools + front + in_front, behind, other)


def _recurring_share(own: Opening, others: Sequence[Opening]) -> float:
    """Of its messages, the text that several others all have. Retrieved passages overlap only by chance."""
    alike = [other.sketch for other in others if _has_mostly_the_same(own, other)]
    closest = sorted(alike, key=lambda sketch: -common_share(own.sketch, sketch))[:_RECURRENCES]
    share = common_share(own.sketch, *closest) if len(closest) == _RECURRENCES else 0
    return share if share >= MOSTLY else 0


def _has_mostly_the_same(own: Opening, other: Opening) -> bool:
    return common_share(own.sketch, other.sketch) >= MOSTLY and (own.tools, own.system) == (other.tools, other.system)


def head_tokens(tools: Sequence[Tool], system: str, profile: Profile) -> int:
    loaded = tuple(tool.definition for tool in tools if not tool.deferred)
    return tool_tokens(loaded, profile) + text_tokens(system, profile)


@lru_cache(maxsize=64)
def tool_tokens(definitions: tuple[bytes, ...], profile: Profile) -> int:
    return render({"tools": [*map(decode, definitions)], "system": "."}, (), profile).tokens


@lru_cache(maxsize=64)
def _shared_text(own: str, other: str) -> tuple[int, int]:
    """Characters of the whole lines that both begin with, and of what else they have in common."""
    if own == other:
        return len(own), 0
    parting = shared_length(own, other)
    cut = own.rfind("\n", 0, parting) + 1
    rest, theirs = own[parting:], other[parting:]
    same_ending = shared_length(rest[::-1], theirs[::-1])
    their_lines = set(theirs.split("\n"))
    common_lines = sum(len(line) + 1 for line in rest.split("\n") if line in their_lines)
    return cut, parting - cut + min(len(rest), max(same_ending, common_lines))


@lru_cache(maxsize=64)
def text_tokens(text: str, profile: Profile) -> int:
    return sum(block.tokens for block in Reading({"system": text}, profile).blocks)
