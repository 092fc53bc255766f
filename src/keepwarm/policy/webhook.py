"""Telling the `webhook` of a hold. A thread does the posting, so no request ever waits for it."""

import atexit
import html
import json
import logging
import threading
from collections import deque
from ssl import SSLContext
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

from keepwarm import forks
from keepwarm.connection import tls_of
from keepwarm.settings import Settings
from keepwarm.store.versions import VersionEvent
from keepwarm.store.versions.reading import label

log = logging.getLogger("keepwarm")
_TIMEOUT_SECONDS = 10
_LONGEST_WAIT_AT_EXIT = 3  # seconds
_MOST_WAITING = 1000


def announce(settings: Settings, hold: VersionEvent, version: int | None) -> None:
    """The post names the version and leaves out its text, which may hold a user's data or a server's instructions."""
    name, app, reason = label(hold.tool.name), hold.asker.app, label(hold.reason)
    whose = f" of {app}" if app else ""
    sentence = f"keepwarm is holding version {version} of the tool {name}{whose} for approval: {reason}."
    message = {
        "event": "tool_held",
        "text": html.escape(sentence, quote=False),  # Chat services read <...> as a link or a mention.
        "name": name,
        "version": version,
        "digest": hold.tool.digest,
        "change": sorted(hold.kinds),
        "by": label(hold.by),
        "app": app,
        "reason": reason,
    }
    outbox.put(settings, message)


class _Outbox:
    """One for each process. Its thread lives only while there is something to post."""

    def __init__(self) -> None:
        self._empty()
        forks.in_each_child(self._empty)  # The parent posts what was waiting.
        atexit.register(self.wait, _LONGEST_WAIT_AT_EXIT)

    def _empty(self) -> None:
        self._lock = threading.Lock()
        self._waiting = deque[tuple[Settings, dict[str, Any]]]()
        self._thread: threading.Thread | None = None

    def put(self, settings: Settings, message: dict[str, Any]) -> None:
        with self._lock:
            if len(self._waiting) >= _MOST_WAITING:
                log.warning("The webhook is too far behind, so it will not be told that %s is held.", message["name"])
                return
            self._waiting.append((settings, message))
            if self._thread is None:
                self._thread = threading.Thread(target=self._post_all, name="keepwarm-webhook", daemon=True)
                self._thread.start()

    def wait(self, seconds: float) -> None:
        if thread := self._thread:
            thread.join(seconds)

    def _post_all(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread = None
                    return
                settings, message = self._waiting.popleft()
            _post(settings, message)


def _post(settings: Settings, message: dict[str, Any]) -> None:
    """There is no second try, since a post that timed out may well have arrived."""
    request = Request(settings.webhook or "", json.dumps(message).encode(), {"content-type": "application/json"})
    try:
        tls = tls_of(settings)
        urlopen(request, timeout=_TIMEOUT_SECONDS, context=tls if isinstance(tls, SSLContext) else None).close()
    except Exception as error:
        # The text of an error is not logged, since it may quote the URL, which is often a secret.
        cause = error.reason if isinstance(error, URLError) else error
        failure = f"status {error.code}" if isinstance(error, HTTPError) else type(cause).__name__
        log.warning("Could not tell the webhook that %s is held (%s).", message["name"], failure)


outbox = _Outbox()
