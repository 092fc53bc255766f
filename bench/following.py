"""Playing a workload as it would run once its owner had followed some advice. No code is shared with `advise`."""

import json
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import count
from typing import NamedTuple

from bench.metering import MeteredSite
from tests.support.scenarios import BOUNDARY
from tests.support.world import blocks

_TICK_SECONDS = 5  # how often keep-alive looks at the clock


class Taken(NamedTuple):
    """The advice that has been followed so far."""

    settings: Mapping[str, object] = {}
    names_users: bool = False
    boundary_at: int | None = None  # the line of the system prompt before which the boundary line goes
    moves_line: int | None = None  # to the end of the system prompt, after the boundary line

    def following(self, item):
        """None if it takes the application's author to follow this item."""
        taken = self._replace(names_users=self.names_users or item.needs_named_users)
        if item.code == "act":
            return taken._replace(settings={name: value for name, value in self.settings.items() if name != "observe"})
        if item.code == "boundary_line":
            return taken._replace(boundary_at=_line_of(item))
        if item.code == "system_differs":
            return taken._replace(moves_line=_line_of(item))
        if item.settings or item.needs_named_users:
            return taken._replace(settings=self.settings | item.settings)
        return None


def _line_of(item):
    return int(item.place.removeprefix("line ")) - 1


class FollowingSite(MeteredSite):
    def __init__(self, workload, taken, size):
        super().__init__(workload.model, workload.replicas, size=size, **(workload.settings | taken.settings))
        self._taken, self._names, self._numbers = taken, {}, count()

    def wait(self, seconds):
        world = self.worlds[0]
        keep_alive = world.engine.keep_alive
        while keep_alive and keep_alive.held.by_key and (step := _TICK_SECONDS - world.now % _TICK_SECONDS) <= seconds:
            super().wait(step)
            keep_alive.refresh_due()
            seconds -= step
        super().wait(seconds)

    def post(self, world, body, betas, headers):
        if body["system"] and (self._taken.boundary_at, self._taken.moves_line) != (None, None):
            body = body | {"system": self._rearranged(blocks({"content": body["system"]}))}
        if not self._taken.names_users:
            return super().post(world, body, betas, headers)
        # A request belongs to whoever got the newest reply that it sends back.
        owners = (self._names.get(_gist(message)) for message in reversed(body["messages"]))
        name = next(filter(None, owners), None) or f"user {next(self._numbers)}"
        reply = super().post(world, body, betas, {"keepwarm-user": name} | headers)
        self._names[_gist(reply)] = name
        return reply

    def _rearranged(self, system):
        """The workloads have what changes in their first block."""
        lines = system[0]["text"].split("\n")
        if self._taken.moves_line is not None:
            lines += [BOUNDARY, lines.pop(self._taken.moves_line)]
        else:
            lines.insert(self._taken.boundary_at, BOUNDARY)
        return [system[0] | {"text": "\n".join(lines)}, *system[1:]]


def _gist(message):
    last = blocks(message)[-1]
    return last.get("id") or last.get("text")


def log_to(file, world):
    """Writes each request and its reply as a line of a request log."""
    send = world.send

    def logged(path, headers, raw):
        started, (status, reply_headers, reply) = world.now, send(path, headers, raw)
        line = {"ts": started, "request": {"headers": headers, "body": json.loads(raw)}}
        file.write(json.dumps(line | {"response": {"status": status, "body": json.loads(reply)}}) + "\n")
        return status, reply_headers, reply

    world.send = logged


def play(workload, taken, size=60, store=None, log=None):
    """Gives the whole bill. The `store` and the `log` are written to those paths."""
    with FollowingSite(workload, taken, size) as site, ExitStack() as files:
        world = site.worlds[0]
        if log:
            log_to(files.enter_context(log.open("w")), world)
        workload.play(site)
        bill = site.bill().cost
        if store:
            world.ledger.database.close()  # which empties its write-ahead log into the file
            shutil.copy(world.settings.state, store)
        return bill
