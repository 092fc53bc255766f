"""How many bytes of request bodies a worker can hold without being killed for its memory."""

import math
import sys
from contextlib import suppress
from pathlib import Path, PurePosixPath

from keepwarm.settings import Settings

_MB = 2**20
_AT_REST = 256 * _MB  # a worker with its caches well filled
_COPIES = 6  # of a body, as it is read, rewritten and sent
_SMALLEST_SHARE = 1 / 32  # of a cap that leaves no room by the figures above


def room_for_bodies(settings: Settings) -> int:
    cap = min(container_cap() / settings.workers, _process_cap())
    affordable = max((cap - _AT_REST) / _COPIES, cap * _SMALLEST_SHARE)
    return int(min(settings.max_in_flight_mb * _MB, affordable))


def container_cap(root: Path = Path("/")) -> float:
    """The lowest memory limit of this process's control group and those above it, in either version of cgroups."""
    caps = [math.inf]
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = PurePosixPath(group.lstrip("/"))
            for folder in (own, *own.parents):
                with suppress(OSError, ValueError):  # a container sees only some of them, and "max" means no limit
                    caps.append(int((root / "sys/fs/cgroup" / controllers / folder / name).read_text()))
    return min(caps)


def _process_cap() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((limit for limit in limits if limit != resource.RLIM_INFINITY), default=math.inf)
