"""The set-up of sockets and TLS that the servers and the commands share."""

import socket
import ssl

from keepwarm.errors import KeepwarmError, SettingsError
from keepwarm.settings import Settings

CONNECT_SECONDS = 30
LOOPBACK = "127.0.0.1"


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


def listen_on_loopback(port: int) -> socket.socket:
    try:
        return socket.create_server((LOOPBACK, port))
    except OSError as error:
        advice = "Choose another --port, or 0 for any."
        raise KeepwarmError(f"Cannot listen on port {port}: {error.strerror}. {advice}") from error
