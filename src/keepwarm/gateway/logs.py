"""Where the gateway's log goes, and in what form."""

import logging
from datetime import UTC, datetime

from keepwarm.api.codec import encode
from keepwarm.settings import Settings

_SPEAKS_HTTP2 = (
    "A client tried HTTP/2, but the gateway speaks only HTTP/1.1. If it is AWS's JavaScript SDK, create its client "
    "with requestHandler: new NodeHttpHandler()."
)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "message": super().format(record).encode(errors="backslashreplace").decode(),
        }
        return encode(line | getattr(record, "fields", {})).decode()


def _without_request_bytes(record: logging.LogRecord) -> bool:
    """aiohttp's parser errors quote the offending header, which may be a credential."""
    error = record.exc_info[1] if record.exc_info else None
    if type(error).__module__ == "aiohttp.http_exceptions":
        is_http2, kind = "PRI/Upgrade" in str(error), type(error).__name__
        record.msg = _SPEAKS_HTTP2 if is_http2 else f"A request was refused because it is not valid HTTP ({kind})."
        record.args, record.exc_info = (), None
    return True


def configure_logging(settings: Settings, level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    text = logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_JsonFormatter() if settings.log_format == "json" else text)
    handler.addFilter(_without_request_bytes)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("keepwarm").setLevel(level)
