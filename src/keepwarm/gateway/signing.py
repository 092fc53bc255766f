"""The gateway under `sign = "aws"`: which calls it signs, whose they are, and the upstream that signs them."""

import asyncio
import posixpath
import re
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict

from keepwarm.api.codec import joined
from keepwarm.bedrock import errors, signing
from keepwarm.bedrock.routes import is_exactly_a_route, route_of
from keepwarm.bedrock.signing import NoCredentials, Signer
from keepwarm.engine import Refusal, endpoint_of
from keepwarm.gateway.guard import TOKEN_HEADER
from keepwarm.gateway.upstream import NETWORK_ERRORS, Upstream, end_to_end, unreachable
from keepwarm.settings import Settings

SIGNED_BY_THE_CALLER = "the body is signed (SigV4), so it cannot be changed; use --sign aws or keepwarm.attach"
CANNOT_HELP = (
    "Requests are arriving with an AWS signature, so keepwarm can add no caching to them, and AWS refuses one that was "
    "signed for the gateway's address. Start the gateway with --sign aws, or give the client a Bedrock API key."
)
_MESSAGES_PATH = re.compile(r"(/anthropic)?/v1/messages(/count_tokens)?")
_INLINE_BYTES = 256 * 2**10  # A larger body is hashed in a thread, so that it does not stall the others.
_DENIED = (401, 403)
_ABOUT_THE_CREDENTIALS = re.compile(r"ExpiredToken|UnrecognizedClient|InvalidSignature|InvalidClientTokenId")


def is_signed(request: web.BaseRequest) -> bool:
    return request.headers.get("authorization", "").startswith("AWS4-") or "X-Amz-Signature=" in request.raw_path


def is_for_aws(request: web.BaseRequest) -> bool:
    """Whether its client expects errors in AWS's shape."""
    is_messages = endpoint_of(request.method, request.path) is not None
    return not is_messages and (route_of(request.path) is not None or is_signed(request))


def take_identity(headers: CIMultiDict[str]) -> str:
    """The caller's token, or else its key id, as the owner of its conversations. Its signature differs each time."""
    identity = headers.get(TOKEN_HEADER) or signing.caller_of(headers)
    for name in signing.CALLERS_HEADERS:
        headers.popall(name, None)
    return identity


def check_signable(method: str, path: str) -> None:
    """The gateway's role may allow much more than its callers should have."""
    calls_a_model = is_exactly_a_route(path) or _MESSAGES_PATH.fullmatch(path)
    if not (method == "POST" and calls_a_model and path == posixpath.normpath(path)):
        raise Refusal(403, "this gateway signs only calls to a model. Send other calls to AWS directly.")


class SigningUpstream(Upstream):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._signer = Signer(settings)

    async def send(
        self, method: str, target: str, headers: CIMultiDict[str], body: Any, *, decompress: bool
    ) -> aiohttp.ClientResponse:
        """`body` is whole. A query is left out: it may hold the caller's signature, and no model call needs one."""
        path, body, headers = target.partition("?")[0], joined(body), headers.copy()
        # Bedrock's own headers start with x-amzn. The others sign a request, or could make it another operation.
        for name in [*signing.CALLERS_HEADERS, *(each for each in headers if each.lower().startswith("x-amz-"))]:
            headers.popall(name, None)
        credentials = await self._credentials()
        reply = await self._send_signed(credentials, path, headers, body)
        if reply.status in _DENIED and _ABOUT_THE_CREDENTIALS.search(reply.headers.get(errors.TYPE_HEADER, "")):
            refusal = await self._as_refusal(reply, credentials)
            refused, credentials = credentials, await self._credentials(instead_of=credentials)
            if credentials == refused:
                raise refusal
            reply = await self._send_signed(credentials, path, headers, body)
        if reply.status in _DENIED:
            raise await self._as_refusal(reply, credentials)
        return reply

    async def _credentials(self, instead_of: Any = None) -> Any:
        try:
            if self._signer.is_ready() and not instead_of:
                return self._signer.credentials()
            return await asyncio.to_thread(self._signer.credentials, instead_of=instead_of)
        except NoCredentials as error:
            raise Refusal(503, str(error)) from None

    async def _send_signed(
        self, credentials: Any, path: str, headers: CIMultiDict[str], body: bytes
    ) -> aiohttp.ClientResponse:
        arguments = credentials, self._base + path, headers, body
        is_large = len(body) > _INLINE_BYTES
        added = (
            await asyncio.to_thread(self._signer.headers, *arguments) if is_large else self._signer.headers(*arguments)
        )
        signed = headers.copy()
        signed.update(added)
        return await super().send("POST", path, signed, body, decompress=True)

    async def _as_refusal(self, reply: aiohttp.ClientResponse, credentials: Any) -> Refusal:
        """AWS's own answer, without the gateway's credentials."""
        try:
            async with reply:
                body = await self.download(reply).read()
        except NETWORK_ERRORS as error:
            raise unreachable(error) from error
        name = reply.headers.get(errors.TYPE_HEADER, errors.exception_name(reply.status))
        refusal = Refusal(reply.status, "AWS refused the gateway's credentials, or their role may not make this call.")
        passed_on = {key.lower(): value for key, value in end_to_end(reply.headers).items()}
        refusal.headers = {k: v for k, v in passed_on.items() if k not in ("content-length", "content-encoding")}
        refusal.headers[errors.TYPE_HEADER], refusal.body = name, signing.without_secrets(body, credentials)
        refusal.headers["keepwarm-reason"] = "the upstream refused the gateway's credentials"
        return refusal
