"""For tests of what happens to thinking."""

import logging
from contextlib import contextmanager

import pytest

from keepwarm.api.prompt import BINDING_BETA
from keepwarm.emulator import Reply
from keepwarm.errors import StoreError

_DOWN = "The store is down."


def dropping(agent):
    """The agent, which now asks the API to leave out stale thinking instead of refusing it."""
    agent.betas = [BINDING_BETA]
    agent.fields["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    return agent


def thoughts_read(result):
    """How many earlier thinking blocks reached the model."""
    changes = result.reply.get("input_transformations") or ()
    return result.seen.raw.count(b'"signature"') - sum(change["type"] == "thinking_dropped" for change in changes)


@contextmanager
def store_down(world):
    """The outage is kept out of the log, where any other error still fails the test."""

    def fail(*arguments, **options):
        raise StoreError(_DOWN)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(logging.getLogger("keepwarm"), "filters", [lambda record: record.getMessage() != _DOWN])
        patch.setattr(world.ledger.database, "rows", fail)
        patch.setattr(world.ledger.database, "transaction", fail)
        yield


@contextmanager
def refusing(emulator, message, is_refused):
    """The emulator gives this error to every request whose body `is_refused`."""
    handle = emulator.handle

    def maybe_refuse(method, path, headers, raw):
        if is_refused(raw):
            emulator.script(Reply.error(400, message))
        return handle(method, path, headers, raw)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(emulator, "handle", maybe_refuse)
        yield
