"""Which logged request each later one seems to answer.

The engine finds a parent by its reply, and never guesses. A log may hold no replies, or a history that was edited
until nothing proves the link, which is just the miss to explain. So this pass supplies the replies, and the links
that the engine must refuse.
"""

from collections import defaultdict
from collections.abc import Container, Sequence

from msgspec import Struct

from keepwarm.analysis.explain.differences import is_another_head
from keepwarm.analysis.explain.prompts import opens_with_summary
from keepwarm.api.codec import decode
from keepwarm.api.prompt import blocks_of
from keepwarm.api.request import Request

_CANDIDATES = 64
_TURNS_SEARCHED = 8
_IGNORED_KEYS = ("id", "tool_use_id", "cache_control")


class Echo(Struct, frozen=True):
    parent: int  # the index of the earlier request
    turn: int  # the assistant turn that repeats its reply, or -1


def find_echoes(requests: Sequence[Request], dead_ends: Container[int], compacted: Container[int]) -> list[Echo | None]:
    """Nothing follows from `dead_ends`. The client says that it compacted the history of those in `compacted`."""
    search = _EchoSearch(requests)
    echoes = []
    for index, request in enumerate(requests):
        echoes.append(echo := search.find(request, compacted=index in compacted))
        if index in dead_ends:
            continue
        if echo and not has_another_head(requests[echo.parent], request):
            search.answered.add(echo.parent)
        search.add(index)
    return echoes


class _EchoSearch:
    def __init__(self, requests: Sequence[Request]) -> None:
        self.answered: set[int] = set()
        self._requests = requests
        self._by_history: defaultdict[int, list[int]] = defaultdict(list)
        self._by_last_turns: defaultdict[bytes, list[int]] = defaultdict(list)
        self._by_length: defaultdict[tuple[bytes, int], list[int]] = defaultdict(list)
        self._by_head: defaultdict[object, list[int]] = defaultdict(list)

    def add(self, index: int) -> None:
        request = self._requests[index]
        self._by_history[request.prefix(request.end)].append(index)
        self._by_length[request.messages[0].digest, request.end].append(index)
        self._by_head[_head(request)].append(index)
        for digest in _last_turns(request, request.end):
            self._by_last_turns[digest].append(index)

    def find(self, request: Request, *, compacted: bool) -> Echo | None:
        roles = [message.role for message in request.messages[: request.end]]
        turns = [i for i, role in enumerate(roles) if role == "assistant" and (not i or roles[i - 1] != role)]
        for turn in turns[: -_TURNS_SEARCHED - 1 : -1]:
            found = self._by_history[request.prefix(turn)][-_CANDIDATES:] or self._resembling(request, turn)
            found = found or self._with_other_ids(request, turn)
            if found:
                return Echo(max(found, key=lambda index: self._rank(request, index)), turn)
        return self._by_head_alone(request, turns, compacted or request.compacted_at >= 0)

    def _resembling(self, request: Request, turn: int) -> list[int]:
        """Requests that end as this one does before `turn`, and share the most with it: half at least."""
        digests = {message.digest for message in request.messages[:turn]}
        shared = {
            index: sum(message.digest in digests for message in self._requests[index].messages)
            for digest in _last_turns(request, turn)
            for index in self._by_last_turns[digest][-_CANDIDATES:]
        }
        most = max(shared.values(), default=0)
        return [i for i, count in shared.items() if count == most and 2 * count + 1 >= min(turn, self._requests[i].end)]

    def _with_other_ids(self, request: Request, turn: int) -> list[int]:
        """Some clients make up the ids of tool calls again for each request."""
        as_long = self._by_length[request.messages[0].digest, turn][-_CANDIDATES:]
        ending = _ending_without_ids(request, turn) if as_long else None
        return [index for index in as_long if _ending_without_ids(self._requests[index], turn) == ending]

    def _by_head_alone(self, request: Request, turns: list[int], compacted: bool) -> Echo | None:
        """After a compaction, or an edit of the only message, the same user, tools and system are all that is left."""
        for index in reversed(self._by_head[_head(request)][-_CANDIDATES:]):
            earlier = self._requests[index]
            if index in self.answered:
                continue
            if compacted or (earlier.end > request.end and opens_with_summary(request)):
                return Echo(index, request.compacted_at)
            if turns == [earlier.end]:
                return Echo(index, earlier.end)
        return None

    def _rank(self, request: Request, index: int) -> tuple[int, ...]:
        earlier = self._requests[index]
        return (
            earlier.user == request.user,
            earlier.system.form == request.system.form,
            earlier.tools.form == request.tools.form,
            len(earlier.tools.by_name.keys() & request.tools.by_name.keys()),
            index not in self.answered,
            index,
        )


def has_another_head(before: Request, request: Request) -> bool:
    """It borrows a history for a job of its own, such as a title or a summary."""
    return is_another_head(len(before.tools.loaded), before.system.text, len(request.tools.loaded), request.system.text)


def _ending_without_ids(request: Request, end: int) -> list[object]:
    messages = [decode(request.history[index]) for index in range(max(0, end - 2), end)]
    blocks = [block for message in messages for block in blocks_of(message.get("content"))]
    return [{key: value for key, value in block.items() if key not in _IGNORED_KEYS} for block in blocks]


def _head(request: Request) -> object:
    return request.tools.content, request.system.form, str(request.user)


def _last_turns(request: Request, end: int) -> list[bytes]:
    """The digests of the last message before `end`, and of the last assistant turn."""
    messages = request.messages[:end]
    replies = (message for message in reversed(messages) if message.role == "assistant")
    return [message.digest for message in (*messages[-1:], next(replies, None)) if message]
