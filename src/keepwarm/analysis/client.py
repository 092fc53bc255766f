"""The blocking client with which `doctor` and `replay` call an upstream."""

import httpx2

from keepwarm.connection import CONNECT_SECONDS, tls_of
from keepwarm.settings import Settings


def upstream_client(settings: Settings) -> httpx2.Client:
    """It follows no redirect, since that would hand the user's key to another host."""
    timeout = httpx2.Timeout(settings.upstream_timeout_seconds, connect=CONNECT_SECONDS)
    return httpx2.Client(timeout=timeout, verify=tls_of(settings), follow_redirects=False)
