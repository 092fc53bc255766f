"""The pages, live and read-only on loopback."""

import asyncio
import socket
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlencode

from aiohttp import web

from keepwarm.analysis.explain.ledger import explain_conversation
from keepwarm.analysis.tool_history import read_history
from keepwarm.api.profiles import Profiles
from keepwarm.connection import LOOPBACK
from keepwarm.engine import Refusal
from keepwarm.errors import KeepwarmError, StoreError
from keepwarm.gateway import guard
from keepwarm.settings import Settings
from keepwarm.store import queries
from keepwarm.store.ledger import Ledger
from keepwarm.text import printable
from keepwarm.web.html import POLICY, render
from keepwarm.web.overview import ORDERS
from keepwarm.web.snapshots import Snapshots
from keepwarm.web.timeline import PAGE, Timelines

_LISTED = 100
_HEADERS = {
    "content-security-policy": f"{POLICY}; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


class _Links:
    def view(self, name: str, **query: object) -> str:
        return ("/" if name == "overview" else f"/{name}") + (f"?{urlencode(query)}" if query else "")

    def conversation(self, conversation: str, request: int | None = None) -> str:
        if request is None:
            return self.view("conversation", id=conversation)
        return self.view("conversation", id=conversation, page=request // PAGE + 1) + f"#r-{request}"


class Dashboard:
    def __init__(self, ledger: Ledger, profiles: Profiles) -> None:
        self.snapshots = Snapshots(ledger, profiles)
        self._ledger, self._profiles = ledger, profiles
        self._local = Settings(host=LOOPBACK)

    async def handle(self, request: web.BaseRequest) -> web.Response:
        # Browsers follow links to the dashboard, so of the gateway's checks only those on Host and Origin apply.
        asked = request.clone(headers={k: request.headers[k] for k in ("host", "origin") if k in request.headers})
        try:
            guard.check_origin(asked, self._local)
        except Refusal:
            return web.Response(status=403, text="Open the dashboard at the address that it printed.", headers=_HEADERS)
        if request.method not in ("GET", "HEAD"):
            return web.Response(
                status=405, text="The dashboard is read-only.", headers=_HEADERS | {"allow": "GET, HEAD"}
            )
        status, page = await asyncio.to_thread(self.page, request.path, request.query)
        return web.Response(status=status, text=page, content_type="text/html", headers=_HEADERS)

    def page(self, path: str, query: Mapping[str, str]) -> tuple[int, str]:
        view, status = path.removeprefix("/") or "overview", 200
        try:
            values = self._values(view, query)
        except KeepwarmError as error:
            view, values, status = "problem", {"problem": str(error)}, 503 if isinstance(error, StoreError) else 404
        return status, render("live.html", view=view, links=_Links(), store=self._ledger.database.name, **values)

    def _values(self, view: str, query: Mapping[str, str]) -> dict[str, Any]:
        number = query.get("page", "")
        page = max(1, int(number)) if number.isdecimal() and len(number) < 8 else 1
        match view:
            case "conversation":
                return self._conversation(printable(query.get("id", "")), page)
            case "conversations":
                snapshot, search = self.snapshots.latest(), query.get("search", "").strip()
                order = query["order"] if query.get("order") in ORDERS else "lost"
                found = snapshot.overview.first(page * _LISTED + 1, order, search)[(page - 1) * _LISTED :]
                paging = {"page": page, "more": len(found) > _LISTED, "order": order, "search": search}
                return {"snapshot": snapshot, "listed": found[:_LISTED], **paging}
            case "tools":
                return {"snapshot": self.snapshots.latest(), "history": read_history(self._ledger.database)}
            case "overview" | "pilot":
                return {"snapshot": self.snapshots.latest()}
        raise KeepwarmError("There is no such page.")

    def _conversation(self, name: str, page: int) -> dict[str, Any]:
        if not (rows := queries.rows_of(self._ledger, name)):
            raise KeepwarmError("No conversation has that id. It may have been forgotten, or have expired.")
        conversation = explain_conversation(rows, self._ledger, self._profiles)
        numbers = range(len(conversation.steps))
        timeline = Timelines(self._ledger).of(conversation, numbers[(page - 1) * PAGE : page * PAGE], rows)
        return {"timeline": timeline, "page": page, "more": page * PAGE < len(numbers)}


@asynccontextmanager
async def serving(ledger: Ledger, profiles: Profiles, listener: socket.socket) -> AsyncIterator[None]:
    dashboard = Dashboard(ledger, profiles)
    runner = web.ServerRunner(web.Server(dashboard.handle, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
        dashboard.snapshots.close()
