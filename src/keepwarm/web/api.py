"""The JSON API for held tools and decisions. docs/governance.md describes it."""

import asyncio
from typing import Annotated, cast

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from keepwarm.analysis.tool_decisions import Verb, decide_as_shown, proposal_of
from keepwarm.store import versions
from keepwarm.store.base import Database
from keepwarm.text import printable
from keepwarm.web.access import OPERATOR, Denied
from keepwarm.web.forms import MAX_REASON

PREFIX = "/api/"


class _Decision(Struct, forbid_unknown_fields=True):
    reason: Annotated[str, Meta(pattern=r"\S", max_length=MAX_REASON)]
    app: str = ""
    revision: str | None = None


def json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(status=status, body=msgspec.json.encode(value), content_type="application/json")


class Api:
    def __init__(self, database: Database) -> None:
        self._database = database

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get(PREFIX + "tools", self._list),
            web.get(PREFIX + "tools/{digest}", self._show),
            web.post(PREFIX + "tools/{digest}/{verb:approve|reject|rollback}", self._decide),
        ]

    async def _list(self, request: web.Request) -> web.Response:
        name, status = request.query.get("name"), request.query.get("status")
        found = await asyncio.to_thread(versions.versions, self._database, name, _app_in(request))
        return json_response([each for each in found if status in (None, each.status)])

    async def _show(self, request: web.Request) -> web.Response:
        digest = request.match_info["digest"]
        return json_response(await asyncio.to_thread(proposal_of, self._database, digest, _app_in(request)))

    async def _decide(self, request: web.Request) -> web.Response:
        try:
            asked = msgspec.json.decode(await request.read(), type=_Decision)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise Denied(400, f'The body must be JSON such as {{"reason": "fixes a typo"}}: {error}.') from error
        decided = await asyncio.to_thread(
            decide_as_shown,
            self._database,
            cast(Verb, request.match_info["verb"]),
            request.match_info["digest"],
            revision=asked.revision,
            operator=request[OPERATOR],
            reason=asked.reason,
            app=printable(asked.app) or _app_in(request),
        )
        warning = {"warning": decided.warning} if decided.warning else {}
        return json_response(msgspec.structs.asdict(decided.version) | warning)


def _app_in(request: web.Request) -> str:
    return printable(request.query.get("app", ""))
