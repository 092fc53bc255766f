"""Signing with this process's own AWS credentials, from botocore's usual chain."""

import os
import re
import threading
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from keepwarm.errors import KeepwarmError, SettingsError
from keepwarm.settings import Settings

CALLERS_HEADERS = (
    "authorization",
    "x-api-key",
    "api-key",
    "x-amz-date",
    "x-amz-security-token",
    "x-amz-content-sha256",
)
_KEY_ID = re.compile(r"AWS4-\S+ Credential=([^/]+)")
_REGION = re.compile(r"\.([a-z]{2,4}(?:-[a-z]+)+-\d+)\.")
_REREAD_SECONDS = 60


class NoCredentials(KeepwarmError):
    """The message quotes nothing, since a credential helper may print secrets."""


def caller_of(headers: Mapping[str, str]) -> str:
    """The key, or key id, by which a caller names itself. Nothing checks it."""
    authorization = headers.get("authorization", "")
    signed = _KEY_ID.match(authorization)
    return signed[1] if signed else authorization.rpartition(" ")[2] or headers.get("x-api-key", "")


class Signer:
    """Safe to share between threads. Making one looks up no credentials."""

    def __init__(self, settings: Settings) -> None:
        service = settings.profiles.platforms.get(settings.platform_name)
        if not (service and service.aws_service):
            raise SettingsError(
                f'sign = "aws" is for AWS, and {settings.upstream} is not there. '
                "Set an upstream such as https://bedrock-runtime.us-east-1.amazonaws.com."
            )
        self._service, self._region = service.aws_service, _region(settings.upstream)
        self._source: Any = None  # botocore's credentials
        self._read_at = 0.0
        self._lock = threading.Lock()

    def is_ready(self) -> bool:
        """Whether `credentials` will answer without reading a file or asking a service."""
        source = self._source
        if hasattr(source, "refresh_needed"):
            return not source.refresh_needed()
        return source is not None and time.monotonic() - self._read_at < _REREAD_SECONDS

    def credentials(self, *, instead_of: Any = None) -> Any:
        """botocore renews those that expire. It reads a file of keys only once, so the chain is asked anew each minute.

        It is also asked anew for something to use `instead_of` credentials that AWS has refused.
        """
        try:
            source = self._source
            is_current = hasattr(source, "refresh_needed") or self.is_ready()
            if not is_current or (instead_of and instead_of == source.get_frozen_credentials()):
                source = self._read_chain(source)
            return source.get_frozen_credentials()
        except NoCredentials:
            raise
        except Exception as error:  # each provider has errors of its own
            advice = "Check that `aws sts get-caller-identity` works there."
            raise NoCredentials(
                f"keepwarm's AWS credentials cannot be read ({type(error).__name__}). {advice}"
            ) from None

    def _read_chain(self, stale: Any) -> Any:
        with self._lock:
            if self._source is stale:  # Otherwise another thread has just done it.
                source = _session().get_credentials()
                if source is None:
                    raise NoCredentials("keepwarm has no AWS credentials to sign with. Give it a role or AWS_PROFILE.")
                self._source, self._read_at = source, time.monotonic()
            return self._source

    def headers(self, credentials: Any, url: str, headers: Mapping[str, str], body: bytes) -> dict[str, str]:
        """What to add to a POST that has these headers. AWS requires that its own are signed, and few others."""
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        signed = {name: value for name, value in headers.items() if name.lower().startswith(("x-amz", "content-type"))}
        request = AWSRequest("POST", url, signed, body)
        SigV4Auth(credentials, self._service, self._region).add_auth(request)
        return dict(request.headers)

    def sign_httpx(self, request: Any) -> None:
        """A request hook for httpx."""
        for name in CALLERS_HEADERS:
            request.headers.pop(name, None)
        request.headers.update(self.headers(self.credentials(), str(request.url), request.headers, request.content))


def without_secrets(text: bytes, credentials: Any) -> bytes:
    """AWS answers a wrong signature with all that was signed, which includes the session token."""
    for secret in filter(None, (credentials.token, credentials.secret_key, credentials.access_key)):
        for spelling in (secret, secret.replace("/", "\\/")):
            text = text.replace(spelling.encode(), b"[hidden]")
    return text


def _session() -> Any:
    try:
        import botocore.session
    except ImportError as error:
        raise SettingsError("sign = \"aws\" needs an extra: pip install 'keepwarm[aws]'") from error
    return botocore.session.Session()


def _region(upstream: str) -> str:
    session = _session()
    named = _REGION.search(urlsplit(upstream).hostname or "")
    try:
        region = named[1] if named else os.environ.get("AWS_REGION") or session.get_config_variable("region")
    except Exception as error:  # botocore's, about a profile or its file
        raise SettingsError(f"Cannot read AWS's settings: {error}") from error
    if not region:
        raise SettingsError(f"{upstream} does not name the region to sign for. Set AWS_REGION.")
    return str(region)
