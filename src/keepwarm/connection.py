"""What every connection to the upstream shares, whether the gateway or a command makes it."""

import ssl

from keepwarm.errors import SettingsError
from keepwarm.settings import Settings

CONNECT_SECONDS = 30


def tls_of(settings: Settings) -> ssl.SSLContext | bool:
    """`ca_file` adds to the system's authorities."""
    if not settings.ca_file:
        return True
    context = ssl.create_default_context()
    try:
        context.load_verify_locations(settings.ca_file)
    except OSError as error:
        raise SettingsError(f"Cannot use ca_file {settings.ca_file}: {error}. It must be a PEM file.") from error
    return context
