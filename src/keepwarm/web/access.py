"""Who may open the dashboard. Without an operator's token that is this machine, and with one it is the operators."""

import hmac
from collections.abc import Mapping
from urllib.parse import urlsplit

from aiohttp import web
from aiohttp_session import get_session
from aiohttp_session.cookie_storage import EncryptedCookieStorage

from keepwarm.errors import KeepwarmError, SettingsError
from keepwarm.gateway import guard
from keepwarm.settings import Settings

SESSION_SECONDS = 12 * 3600
OPERATOR = web.RequestKey("operator", str)  # the name, which is empty where there is no login


class Denied(KeepwarmError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def has_operators(settings: Settings) -> bool:
    return any(token.operator for token in settings.tokens.values())


def check_exposure(host: str, settings: Settings) -> None:
    if not (guard.is_loopback(host) or has_operators(settings)):
        raise SettingsError(
            f"Listening on {host} would let other machines read your prompts and tools. Add a [tokens.NAME] with "
            "operator = true to keepwarm.toml, and the dashboard asks for that token."
        )


def session_storage(store_secret: bytes) -> EncryptedCookieStorage:
    """The cookie holds the operator's token, encrypted under a key that every dashboard on the store shares.

    So a session outlives a restart and ends when its token is revoked, and reading the store is not enough to make one.
    """
    key = hmac.digest(store_secret, b"dashboard session", "sha256")
    return EncryptedCookieStorage(key, cookie_name="keepwarm-session", max_age=SESSION_SECONDS, samesite="Lax")


def operator_with(token: str, settings: Settings) -> str:
    """The operator's name."""
    holder = settings.holder_of(token.strip())
    if holder is None:
        raise Denied(401, "That token is not in keepwarm.toml." if token else "An operator's token is needed.")
    if not holder.operator:
        raise Denied(403, "That token is not an operator's. Only one with `operator = true` opens the dashboard.")
    return holder.name


async def operator_in_session(request: web.Request, settings: Settings) -> str:
    return operator_with((await get_session(request)).get("token", ""), settings)


def operator_in_headers(headers: Mapping[str, str], settings: Settings) -> str:
    """The API takes no cookie, so a browser can never be made to call it in someone's name."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    return operator_with(headers.get(guard.TOKEN_HEADER) or (bearer if scheme.lower() == "bearer" else ""), settings)


def check_is_local(request: web.Request) -> None:
    """Without a login, a web page could read the dashboard by pointing its own domain at this machine."""
    host = request.headers.get("host", "localhost")
    try:
        is_local = guard.is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        is_local = False
    if not is_local:
        raise Denied(403, "Open the dashboard at the address that it printed.")


def check_site(request: web.Request) -> None:
    """Another site may link to a page, and do nothing else. A link sends no Origin."""
    origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site")
    if request.method in ("GET", "HEAD") and origin is None:
        return
    if site is not None:  # The browser's own word also holds behind a proxy that rewrites Host.
        is_own = site in ("same-origin", "none")
    else:
        is_own = origin is None or origin.partition("://")[2].lower() == request.host.lower()
    if not is_own:
        raise Denied(403, "The request came from another site, so it was refused.")


def came_by_https(request: web.Request) -> bool:
    """The dashboard has no TLS of its own, so this is what the browser or a proxy says."""
    is_forwarded = request.headers.get("x-forwarded-proto", "").startswith("https")
    return is_forwarded or request.headers.get("origin", "").startswith("https://")
