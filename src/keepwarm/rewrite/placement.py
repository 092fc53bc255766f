"""Where inserted messages may sit, and which of the parent's still have their place."""

from bisect import bisect_left
from dataclasses import dataclass

from msgspec import structs

from keepwarm.api.profiles import Model
from keepwarm.api.request import Request
from keepwarm.rewrite.state import Insertion, Parent


@dataclass(frozen=True, slots=True)
class Tail:
    """The index at which each kind of change can be said now; None where it would be refused or not heeded."""

    tools: int | None
    text: int | None
    effort: int | None


def find_tail(request: Request, parent: Parent | None, model: Model) -> Tail:
    messages, end = request.messages, request.end
    if end < len(messages) and (any(m.clues for m in messages[end:]) or (parent and parent.echo >= end)):
        # The turn is paused, not prefilled: it was sampled without the change, so nothing may go before it.
        takes_text = messages[-1].ends_in_server_result and model.heeds_text_after_tool_results
        return Tail(None, len(messages) if takes_text and not _server_call_is_open(request) else None, None)
    last = next((messages[i] for i in reversed(range(end)) if messages[i].role != "system"), None)
    if last is None or last.role != "user":
        return Tail(None, None, None)
    heeded = last.new_input or model.heeds_text_after_tool_results
    return Tail(end, end if heeded and not _server_call_is_open(request) else None, end if last.new_input else None)


def before_a_paused_turn(request: Request, tail: Tail) -> Tail:
    """The last place for a tool change that still counts, which is after any compaction block."""
    end = request.end
    has_a_place = request.compacted_at < end < len(request.messages) and request.messages[end - 1].role == "user"
    return Tail(end, None, None) if tail.tools is None and has_a_place else tail


def open_user_turn(request: Request, parent: Parent | None) -> int | None:
    """The index of the user message that the model has yet to answer, if text may still be added to it."""
    messages = request.messages
    at = next((index for index in reversed(range(len(messages))) if messages[index].role != "system"), 0)
    is_prefilled = request.end < len(messages) and not (parent and parent.echo >= request.end)
    at = request.end - 1 if is_prefilled and not any(m.clues for m in messages[request.end :]) else at
    is_open = at >= 0 and messages[at].role == "user" and messages[at].blocks and not request.repeat_token
    return at if is_open and not _server_call_is_open(request) else None


def forgets_its_thinking(request: Request, model: Model, at: int) -> bool:
    """Whether text after this user message would make the model drop its thinking, and with that the cache."""
    is_in_a_tool_loop = not request.messages[at].new_input
    return is_in_a_tool_loop and not model.keeps_earlier_thinking and request.replays_thinking()


def _server_call_is_open(request: Request) -> bool:
    """The API refuses system text while a server tool call is unanswered, which can last for many assistant turns."""
    if not any(request.messages[index].server_calls for index in request.notable):
        return False
    answered: set[str] = set()
    for message in reversed(request.messages):
        if message.server_results:
            answered.update(message.server_results)
        if message.server_calls and not answered.issuperset(message.server_calls):
            return True
        if message.role == "user" and not message.results:
            break
    return False


def surviving(request: Request, parent: Parent) -> tuple[Insertion, ...]:
    """The parent's insertions that lie before the first message that the client changed."""
    insertions = parent.turn.state.insertions
    if not insertions:
        return insertions
    count = len(insertions)
    if request.prefix(insertions[-1].at) != insertions[-1].prefix:
        count = bisect_left(insertions, True, key=lambda insertion: request.prefix(insertion.at) != insertion.prefix)
    while count and not _precedes_a_reply(request, insertions[count - 1].at):
        count -= 1
    if count == 0 and request.compacted_at >= 0:
        return _among_kept_turns(request, parent)
    return insertions if count == len(insertions) else insertions[:count]


def _precedes_a_reply(request: Request, at: int) -> bool:
    return next((m.role for m in request.messages[at:] if m.role != "system"), "assistant") == "assistant"


def _among_kept_turns(request: Request, parent: Parent) -> tuple[Insertion, ...]:
    """Turns kept behind a compaction block moved up the list, and their thinking was signed over these."""
    shift = parent.echo - parent.turn.trace.end
    moved: list[Insertion] = []
    for insertion in parent.turn.state.insertions:
        at = insertion.at + shift
        if (
            request.compacted_at < at - 1 < len(request.messages)
            and request.messages[at - 1].digest == insertion.anchor
        ):
            moved.append(structs.replace(insertion, at=at, prefix=request.prefix(at)))
        elif moved:
            return ()
    # A patch only applies after all earlier ones.
    lost_text = any(insertion.patch for insertion in parent.turn.state.insertions[: -len(moved) or None])
    if (lost_text and any(i.patch for i in moved)) or not all(_precedes_a_reply(request, i.at) for i in moved):
        return ()
    return tuple(moved)
