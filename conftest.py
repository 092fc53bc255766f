"""No test may reach the real API or this machine's credentials."""

import gc
import ipaddress
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

SHARED_DATA = Path(__file__).parent.parent / "shared" / "data"
MOST_WORKERS = 8  # Each imports everything and starts a PostgreSQL of its own.
MEMORY = "/dev/shm"
CLOSED_PORT = "http://127.0.0.1:9"
OUTSIDE_SETTINGS = ("ANTHROPIC_", "CLAUDE_", "KEEPWARM_", "AWS_", "GOOGLE_", "CLOUDSDK_", "AZURE_", "XDG_", "OTEL_")

# Without shrinking, which takes minutes over whole conversations.
settings.register_profile(
    "seeded", derandomize=True, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Set before collection, so that module-level code and child processes are covered too.
for name in list(os.environ):
    if name.startswith(OUTSIDE_SETTINGS):
        del os.environ[name]
# Tests make thousands of stores, and waiting for a disk to flush each would double their time.
if os.access(MEMORY, os.W_OK) and shutil.disk_usage(MEMORY).free > 2**32 and "TMPDIR" not in os.environ:
    os.environ["TMPDIR"] = tempfile.tempdir = MEMORY
# Nor should each of the many child processes compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
_home = tempfile.TemporaryDirectory(prefix="keepwarm-home-", ignore_cleanup_errors=True)
os.environ.update(
    HOME=_home.name,
    USERPROFILE=_home.name,
    ANTHROPIC_API_KEY="dummy",
    ANTHROPIC_BASE_URL=CLOSED_PORT,
    KEEPWARM_UPSTREAM=CLOSED_PORT,
    AWS_EC2_METADATA_DISABLED="true",
)


def _loopback_only(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host in (None, "", "localhost"):
        return
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        address = None
    if not (address and (address.is_loopback or address.is_unspecified)):
        raise RuntimeError(f"Tests may only connect to loopback, not to {host}")


sys.addaudithook(_loopback_only)


def pytest_collection_finish():
    """The imported packages and the collected tests live to the end, so the garbage collector need not look at them."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Many tests wait for a server or a child process, so one worker more than there are cores keeps those busy."""
    return min((os.cpu_count() or 1) + 1, MOST_WORKERS)


@pytest.fixture(autouse=True)
def _fresh_home(monkeypatch):
    home = tempfile.mkdtemp(dir=_home.name)
    monkeypatch.setenv("HOME", home)
    monkeypatch.setenv("USERPROFILE", home)


@pytest.fixture(autouse=True)
def _no_progress(monkeypatch):
    """What a command prints must not depend on how busy the machine is."""
    monkeypatch.setattr("keepwarm.cli.progress.QUIET_SECONDS", 3600)


@pytest.fixture(scope="session")
def shared_data():
    """Third-party recordings, which their licences keep out of this repository."""
    if not SHARED_DATA.is_dir():
        pytest.skip("the third-party recordings are not beside this checkout")
    return SHARED_DATA
