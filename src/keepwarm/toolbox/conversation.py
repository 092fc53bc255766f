"""One conversation: the tools for each request, and running what the model then calls."""

import asyncio
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from anthropic.lib.tools import ToolError

from keepwarm.text import printable, shorten
from keepwarm.toolbox import discovery
from keepwarm.toolbox.changes import Changes
from keepwarm.toolbox.discovery import blocks, get
from keepwarm.toolbox.entries import ToolEntry, from_code
from keepwarm.toolbox.errors import ToolboxError, log
from keepwarm.toolbox.offer import ToolOffer
from keepwarm.toolbox.own import OwnSteps
from keepwarm.toolbox.running import as_content, as_error_content, call_function
from keepwarm.toolbox.stock import Stock
from keepwarm.toolbox.views import ToolView

_current: ContextVar["Conversation"] = ContextVar("conversation")
_SEARCH = from_code(discovery.search_tool(""), discovery.search_tool, None, True, None)  # only checks arguments


def current_conversation() -> "Conversation":
    """Inside a tool: the conversation that called it."""
    if (conversation := _current.get(None)) is None:
        raise ToolboxError("current_conversation() works only inside a tool that a Toolbox is running.")
    return conversation


class Conversation(Changes):
    """Call `tools` before each request and `run` on each reply. Changes made here apply to this conversation alone."""

    _own: OwnSteps

    def __init__(self, box: Stock, id: str | None, model: str | None, state: dict[str, Any]) -> None:
        self.id, self.state = "" if id is None else printable(str(id)), state
        self._box, self._catalogue, self._model = box, box._catalogue, model or ""
        self._own = OwnSteps(self._catalogue.journal, self.id)
        self._offer: ToolOffer | None = None

    def tools(self, messages: Iterable[Any]) -> list[Any]:
        """The `tools` of the next request, whose `messages` these are."""
        self._wait_for_servers()
        history, view = discovery.read_history(messages), self._view()
        offer = self._offer_for(view, history)
        if offer.memory.began_here and self._own.known_as(offer.key):
            view = self._view()
        return offer.tools(view, history)

    async def atools(self, messages: Iterable[Any]) -> list[Any]:
        return await asyncio.to_thread(self.tools, messages)

    def searchable(self) -> str:
        """What could be searched at the start, for the `system` prompt: the API's own searches do not say."""
        self._wait_for_servers()
        return self._offer_for(self._view(), discovery.read_history([])).memory.listing

    def run(self, reply: Any) -> list[Any]:
        """Run the reply's tool calls in parallel. Gives a tool_result for each, in order; none if it made no call."""
        self._wait_for_servers()
        return self._box._call_loop.wait_for(self.arun(reply))

    async def arun(self, reply: Any) -> list[Any]:
        """As `run`. Async tools run on the caller's event loop."""
        if (offer := self._offer) is None:
            raise ToolboxError("Call tools(messages) first: a call is checked against what the model was offered.")
        content = list(reply if isinstance(reply, list | tuple) else blocks(reply))
        offer.memory.model = get(reply, "model") or offer.memory.model
        view = self._view()
        offer.load(discovery.read_history([{"role": "assistant", "content": content}]).found, view)
        calls = [block for block in content if get(block, "type") == "tool_use"]
        out_of_room = get(reply, "stop_reason") in ("max_tokens", "model_context_window_exceeded")
        results = await asyncio.gather(
            *(self._result(call, offer, view, cut_off=out_of_room and call is content[-1]) for call in calls)
        )
        if calls:
            if not offer.key:
                offer.key, offer.memory.began_here = get(calls[0], "id"), True
                self._own.known_as(offer.key)
                self._view()
            offer.note_call(str(get(calls[0], "id")))
            self._tell_of_arrivals(offer, calls, results)
        offer.save()
        return results

    def _view(self) -> ToolView:
        with self._catalogue.lock.held():
            self._own.synchronise()
        return self._catalogue.view(self, self._own.steps)

    def _wait_for_servers(self) -> None:
        self._box._wait_for_servers()

    def _offer_for(self, view: ToolView, history: discovery.SearchHistory) -> ToolOffer:
        self._offer = self._offer or ToolOffer(self._box, self.id, self._model, view, history)
        return self._offer

    async def _result(self, call: Any, offer: ToolOffer, view: ToolView, *, cut_off: bool) -> dict[str, Any]:
        name, arguments = str(get(call, "name")), get(call, "input")
        result = {"type": "tool_result", "tool_use_id": get(call, "id")}
        seconds = (name in offer.entries and offer.entries[name].timeout) or self._box.timeout
        _current.set(self)
        try:
            async with asyncio.timeout(seconds) as limit:
                if cut_off:
                    raise _not_run(name, "the reply ran out of tokens, so its arguments may be incomplete")
                if name == discovery.SEARCH and offer.memory.search:
                    return result | {"content": await self._search(arguments, offer, view)}
                return result | {"content": as_content(await self._call(name, arguments, offer, view))}
        except ToolError as error:
            content = error.content if isinstance(error.content, str) else list(error.content)
            message = (content and as_error_content(content)) or f"{name} failed."
        except Exception as error:  # the model is told, and may try something else
            if limit.expired():
                message = f"{name} timed out after {seconds:g} seconds. It may still have had its effect."
            else:
                log.warning("The tool %s failed.", printable(name), exc_info=True)
                message = repr(error)
        return result | {"content": message, "is_error": True}

    async def _call(self, name: str, arguments: Any, offer: ToolOffer, view: ToolView) -> Any:
        if (entry := view.entries.get(name)) and entry.server and name in offer.entries:
            # A server need not announce a change, and may have restarted, so its list is read again before each call.
            # That comes before any refusal, since the server may have undone the change that was refused.
            await asyncio.wrap_future(self._box._server_loop.submit(entry.server.refresh()))
            view = self._view()
        offered = _callable(name, offer, view)
        _check(offered, arguments)
        if offered.call:
            return await call_function(offered.call, arguments)
        live = view.entries[name]
        if live.server is None:
            raise _not_run(name, "the application has no function for it in this process")
        return await asyncio.wrap_future(self._box._server_loop.submit(live.server.call(live.remote_name, arguments)))

    async def _search(self, arguments: Any, offer: ToolOffer, view: ToolView) -> Any:
        _check(_SEARCH, arguments)
        query, limit = arguments["query"], int(arguments.get("limit", discovery.DEFAULT_RESULTS))
        names = await call_function(self._box._find, view.deferrable.values(), query, limit)
        hits = [entry for name in names if (entry := offer.version(name, view))]
        if fresh := [entry.name for entry in hits if offer.can_refer_to(entry)]:
            offer.load(fresh, view)
            return [{"type": "tool_reference", "tool_name": name} for name in fresh]
        named = [name for name in view.loaded if name in query]
        if loaded := [*named, *(entry.name for entry in hits)]:
            return f"Already loaded, so call directly: {', '.join(loaded)}"
        starting = [name for name, each in self._box._connections.items() if not each.server.has_listed]
        return "No tool matches. Try other words." + (f" Not connected yet: {', '.join(starting)}." if starting else "")

    def _tell_of_arrivals(self, offer: ToolOffer, calls: list[Any], results: list[dict[str, Any]]) -> None:
        """In a tool result, which moves no prefix on any model. References and results for code can hold no more."""
        for call, result in zip(calls, results, strict=True):
            content = result["content"]
            if get(get(call, "caller"), "type") not in (None, "direct") or discovery.holds_references(content):
                continue
            if names := offer.arrivals(self._view()):
                if isinstance(content, str):
                    content = [{"type": "text", "text": content}] if content.strip() else []
                result["content"] = [*content, discovery.news(names)]
            return


def _callable(name: str, offer: ToolOffer, view: ToolView) -> ToolEntry:
    """The version that the model was offered, if the tool may run now."""
    offered = offer.entries.get(name)
    if offered and name in view.entries:
        offer.version(name, view)
    if reason := view.refusals.get(name) or offer.refusal(name):
        raise _not_run(name, reason)
    if name not in view.entries:
        raise _not_run(name, "its MCP server is not offering it now" if offered else "there is no such tool")
    if offered is None or (name in offer.unfound and name not in offer.memory.found):
        advice = "search for it first" if name in view.deferrable and offer.memory.search else "try it again"
        raise _not_run(name, f"it had not been offered when it was called; {advice}")
    if offered.digest in view.taken_back:
        raise _not_run(name, "that version has been taken back; call it again as it is now defined")
    return offered


def _check(entry: ToolEntry, arguments: Any) -> None:
    if faults := entry.argument_faults(arguments):
        raise _not_run(entry.name, "its arguments do not fit its schema. " + "; ".join(faults))


def _not_run(name: str, reason: str) -> ToolError:
    return ToolError(f"{shorten(printable(name), 200)} was not run: {reason}.")
