"""The pages, served on loopback to browsers that only read."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from keepwarm.connection import LOOPBACK
from keepwarm.engine import Refusal
from keepwarm.gateway import guard
from keepwarm.settings import Settings
from keepwarm.store.ledger import Ledger
from keepwarm.web.html import POLICY
from keepwarm.web.pages import Pages

_HEADERS = {
    "content-security-policy": f"{POLICY}; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-store",
}


class Dashboard:
    def __init__(self, ledger: Ledger, settings: Settings) -> None:
        self._pages, self._local = Pages(ledger, settings), Settings(host=LOOPBACK)
        self._pages.page("/absent", {})  # Compiling the templates would take half of the first page's time.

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
        status, page = await asyncio.to_thread(self._pages.page, request.path, request.query)
        return web.Response(status=status, text=page, content_type="text/html", headers=_HEADERS)


@asynccontextmanager
async def serving(ledger: Ledger, settings: Settings, listener: socket.socket) -> AsyncIterator[None]:
    dashboard = Dashboard(ledger, settings)
    runner = web.ServerRunner(web.Server(dashboard.handle, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
