"""Who may use the gateway."""

import ipaddress
import re
from functools import lru_cache

from aiohttp import web

from keepwarm.engine import Refusal
from keepwarm.errors import SettingsError
from keepwarm.settings import Holder, Settings

TOKEN_HEADER = "keepwarm-token"


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


@lru_cache(256)
def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _host_of(authority: str) -> str:
    return (authority[1:].partition("]")[0] if authority.startswith("[") else authority.partition(":")[0]).lower()


def needs_a_token(settings: Settings) -> bool:
    """Operators' tokens are meant for the dashboard, so they alone lock no client out of a gateway that may be open."""
    if settings.token or not settings.tokens:
        return bool(settings.token)
    may_be_open = is_loopback(settings.host) or settings.allow_unauthenticated
    return not (may_be_open and all(token.operator for token in settings.tokens.values()))


def check_exposure(settings: Settings) -> None:
    is_guarded = is_loopback(settings.host) or needs_a_token(settings)
    if settings.sign and (settings.allow_unauthenticated or not is_guarded):
        raise SettingsError(
            'With sign = "aws", whoever can reach the gateway spends its AWS account. Listen on loopback or set '
            "KEEPWARM_TOKEN, and leave allow_unauthenticated off."
        )
    if not (is_guarded or settings.allow_unauthenticated):
        raise SettingsError(
            f"Listening on {settings.host} would let other machines use this gateway. Set KEEPWARM_TOKEN or add "
            f"[tokens.NAME], for clients to send in the {TOKEN_HEADER} header, or pass --allow-unauthenticated."
        )


def check_origin(request: web.BaseRequest, settings: Settings) -> None:
    """A web page can reach a local port directly, or by pointing its own domain at it."""
    headers, allowed = request.headers, [*map(_host_of, settings.allowed_hosts)]
    origin = headers.get("origin")
    from_page = origin is not None or headers.get("sec-fetch-site", "none") != "none"
    if from_page and _host_of((origin or "").partition("://")[2]) not in allowed:
        raise Refusal(403, "requests from web pages are refused. To allow one, add its host to allowed_hosts.")
    host = _host_of(headers.get("host", "localhost"))
    if is_loopback(host) or host in allowed:
        return
    # No page can own an address or a name without a dot, and none knows the token.
    if is_loopback(settings.host) or not (needs_a_token(settings) or _address(host) or "." not in host):
        raise Refusal(
            403, "the Host header names another server. If it is this gateway's name, add it to allowed_hosts."
        )


def check_target(request: web.BaseRequest) -> None:
    """The target is appended to the upstream's URL, and must stay under it."""
    if not request.raw_path.startswith("/"):
        raise Refusal(400, "this is not a forward proxy. Use its address as the API's base URL.")
    if ".." in request.path and ".." in re.split(r"[/\\;]", request.path):
        raise Refusal(400, "the path has a .. segment, which could lead outside the API. Send it without one.")


def check_token(request: web.BaseRequest, settings: Settings, *, bearer: bool = False) -> Holder | None:
    """`bearer` is for /metrics, since Prometheus sends its token that way. So can AWS's SDKs, if the gateway signs."""
    if not (settings.token or settings.tokens):
        return None
    given = request.headers.get(TOKEN_HEADER, "")
    if (bearer or settings.sign) and not given:
        given = request.headers.get("authorization", "").removeprefix("Bearer ")
    holder = settings.holder_of(given)
    if holder is None and needs_a_token(settings):
        raise Refusal(401, f"this gateway needs a valid token. Send yours in the {TOKEN_HEADER} header.")
    return holder
