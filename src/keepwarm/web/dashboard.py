"""The dashboard's server: its routes, its login, and the decisions that operators post."""

import asyncio
import re
import socket
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlencode

from aiohttp import web
from aiohttp.typedefs import Handler
from aiohttp_session import get_session, new_session, session_middleware

from keepwarm.analysis.tool_decisions import UnknownVersion, decide_as_shown
from keepwarm.errors import KeepwarmError, StoreError
from keepwarm.settings import Settings
from keepwarm.store.ledger import Ledger
from keepwarm.text import printable, shorten
from keepwarm.web import access, api
from keepwarm.web.access import OPERATOR, Denied
from keepwarm.web.forms import DecisionForm, LoginForm, SessionForm, csrf_field
from keepwarm.web.html import POLICY, render
from keepwarm.web.pages import Pages, Visit

_HEADERS = {
    "content-security-policy": f"{POLICY}; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",  # Under no-referrer, a browser would not give the Origin of a form.
    "cache-control": "no-store",
}
_OWN_PAGE = re.compile(r"/[a-z]*(\?[!-~]*)?")
_LONGEST_MESSAGE = 700  # A cookie holds 4 KB, and encryption adds a third.
_READ_ONLY = "The dashboard is read-only. To decide from here, add a [tokens.NAME] with operator = true."


class Dashboard:
    def __init__(self, ledger: Ledger, settings: Settings, config: Path | None = None) -> None:
        self._ledger, self._settings, self._config = ledger, settings, config
        self._has_login = access.has_operators(settings)
        self._pages = Pages(ledger, settings, config)
        self._pages.page("/absent", {})  # Compiling the templates would take half of the first page's time.

    def reload(self, settings: Settings) -> None:
        """The tokens and the advice follow the new settings.

        Whether there is a login is settled at the start, so that revoking the last operator lets nobody in.
        """
        self._settings = settings
        self._pages = Pages(self._ledger, settings, self._config)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._answer])
        app.add_routes(api.Api(self._ledger.database).routes())
        if self._has_login:
            warnings.filterwarnings("ignore", category=web.NotAppKeyWarning, module="aiohttp_session")
            app.middlewares.append(session_middleware(access.session_storage(self._ledger.secret())))
            app.router.add_get("/login", self._login_page)
            app.router.add_post("/login", self._log_in)
            app.router.add_post("/logout", self._log_out)
            app.router.add_post("/decide", self._decide)
        app.middlewares.append(self._admit)
        app.router.add_get("/{view:[^/]*}", self._page)
        return app

    @web.middleware
    async def _answer(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Every response passes here last."""
        try:
            response = await handler(request)
        except web.HTTPException as error:
            response = _failure(request, error.status, f"{error.reason}.")
        except KeepwarmError as error:
            response = _failure(request, _status_of(error), str(error))
        response.headers.update(_HEADERS)
        for cookie in response.cookies.values():
            cookie["secure"] = access.came_by_https(request)
        return response

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        access.check_site(request)
        only_reads = request.method in ("GET", "HEAD")
        if not self._has_login:
            access.check_is_local(request)
            if not only_reads:
                raise Denied(405, _READ_ONLY)
        elif request.path.startswith(api.PREFIX):
            request[OPERATOR] = access.operator_in_headers(request.headers, self._settings)
        elif request.path != "/login":
            try:
                request[OPERATOR] = await access.operator_in_session(request, self._settings)
            except Denied:
                if only_reads:
                    return _redirect("/login", next=request.raw_path)
                return await _login_form(request, "/tools", "Nothing was done, since you are not logged in.", 401)
        return await handler(request)

    async def _page(self, request: web.Request) -> web.Response:
        visit = Visit()
        if self._has_login:
            messages = (await get_session(request)).pop("messages", ())
            visit = Visit(request[OPERATOR], await csrf_field(request), messages)
        return _html(*await asyncio.to_thread(self._pages.page, request.path, request.query, visit))

    async def _login_page(self, request: web.Request) -> web.Response:
        return await _login_form(request, request.query.get("next", "/"))

    async def _log_in(self, request: web.Request) -> web.Response:
        form = await LoginForm.posted_in(request)
        token, destination = form.token.data or "", form.next.data or ""
        try:
            access.operator_with(token, self._settings)
        except Denied as denied:
            return await _login_form(request, destination, str(denied), denied.status)
        (await new_session(request))["token"] = token.strip()
        await csrf_field(request)  # Pages that are opened together then share one secret.
        return _redirect(destination if _OWN_PAGE.fullmatch(destination) else "/")

    async def _log_out(self, request: web.Request) -> web.Response:
        await SessionForm.posted_in(request)
        (await get_session(request)).invalidate()
        return _redirect("/login")

    async def _decide(self, request: web.Request) -> web.Response:
        """Whatever comes of it, the operator then sees the version as it now stands."""
        form = await DecisionForm.posted_in(request)
        asked = form.data
        shown = {"digest": asked["digest"] or "", "app": printable(asked["app"] or "")}
        try:
            if form.problems:
                raise Denied(400, f"Nothing was decided. {form.problems}")
            decided = await asyncio.to_thread(
                decide_as_shown,
                self._ledger.database,
                asked["verb"],
                revision=asked["revision"],
                operator=request[OPERATOR],
                reason=asked["reason"],
                **shown,
            )
        except KeepwarmError as error:
            visit = Visit(request[OPERATOR], await csrf_field(request), [("refused", str(error))])
            _, page = await asyncio.to_thread(self._pages.page, "/tool", shown, visit)
            return _html(_status_of(error), page)
        messages = [("done", decided.outcome), ("warning", decided.warning)]
        session = await get_session(request)
        session["messages"] = [(tone, shorten(text, _LONGEST_MESSAGE)) for tone, text in messages if text]
        return _redirect("/tool", **shown)


def _status_of(error: KeepwarmError) -> int:
    match error:
        case Denied():
            return error.status
        case UnknownVersion():
            return 404
        case StoreError():
            return 503
    return 409  # The decision does not fit the versions as they stand.


def _failure(request: web.Request, status: int, message: str) -> web.Response:
    if request.path.startswith(api.PREFIX):
        response = api.json_response({"error": message}, status)
    else:
        response = web.Response(status=status, text=message)
    response.headers.update({401: {"www-authenticate": "Bearer"}, 405: {"allow": "GET, HEAD"}}.get(status, {}))
    return response


async def _login_form(request: web.Request, destination: str, problem: str = "", status: int = 200) -> web.Response:
    return _html(status, render("login.html", csrf_field=await csrf_field(request), next=destination, problem=problem))


def _html(status: int, page: str) -> web.Response:
    return web.Response(status=status, text=page, content_type="text/html")


def _redirect(path: str, **query: str) -> web.Response:
    given = urlencode({name: value for name, value in query.items() if value}, errors="replace")
    return web.Response(status=303, headers={"location": f"{path}?{given}" if given else path})


@asynccontextmanager
async def serving(dashboard: Dashboard, listener: socket.socket) -> AsyncIterator[None]:
    runner = web.AppRunner(dashboard.application(), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()
