"""Reading the settings again, for SIGHUP."""

import logging
import secrets
from collections.abc import Callable

from msgspec import structs

from keepwarm.errors import KeepwarmError
from keepwarm.gateway.guard import check_exposure, needs_a_token
from keepwarm.policy.governor import read_policy
from keepwarm.settings import Settings

log = logging.getLogger("keepwarm")
# The sockets, processes and connections that a gateway has already made depend on these.
NEED_A_RESTART = (
    "host",
    "port",
    "workers",
    "state",
    "upstream",
    "platform",
    "sign",
    "ca_file",
    "log_format",
    "max_in_flight_mb",
    "upstream_timeout_seconds",
)


def reread(load: Callable[[], Settings], running: Settings) -> Settings | None:
    """The settings to go on with. None, and a line in the log, if the new ones are at fault."""
    try:
        settings, ignored = _applicable(load(), running)
    except Exception as error:
        is_a_bug = not isinstance(error, KeepwarmError)
        log.error("The settings were not reloaded, and nothing has changed. %s", error, exc_info=is_a_bug)
        return None
    if ignored:
        log.warning("You changed settings that keep their old values until a restart: %s.", ", ".join(ignored))
    if needs_a_token(running) and not needs_a_token(settings):
        # Revoking the last token must not let everybody in, so it is replaced by one that nobody has.
        log.warning(
            "The new settings have no token for clients, so every client is now refused. Add a token and reload, "
            "or restart the gateway to serve without tokens."
        )
        return structs.replace(settings, token=secrets.token_hex())
    return settings


def _applicable(wanted: Settings, running: Settings) -> tuple[Settings, list[str]]:
    """Checks all that a start would. Also gives the changed keys that it cannot apply."""
    kept = {key: getattr(running, key) for key in NEED_A_RESTART if getattr(wanted, key) != getattr(running, key)}
    settings = structs.replace(wanted, **kept)
    check_exposure(settings)
    read_policy(settings.policy)
    return settings, [*kept]
