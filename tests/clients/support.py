"""A gateway in front of an emulator, and what it means for a request to be faithful or to keep the prefix."""

import json
from contextlib import contextmanager

from keepwarm.api.prompt import blocks_of
from keepwarm.engine import Engine
from keepwarm.gateway.server import in_thread
from keepwarm.settings import Settings
from keepwarm.store.database import open_database
from tests.support.world import unsplit

THINKING = ("thinking", "redacted_thinking")


@contextmanager
def gateway(emulator, folder, **options):
    with emulator.serve() as upstream:
        settings = Settings(upstream=upstream, platform="anthropic", port=0, state=str(folder / "state.db"), **options)
        with in_thread(Engine(settings, open_database(settings.state))) as url:
            yield url


def unmarked(content):
    return [{key: value for key, value in block.items() if key != "cache_control"} for block in blocks_of(content)]


def history(body, without=()):
    return [
        message | {"content": [block for block in unmarked(message["content"]) if block["type"] not in without]}
        for message in unsplit(body)["messages"]
    ]


def system_text(body):
    texts = [block["text"] for block in blocks_of(body.get("system") or [])]
    return "\n".join(text for text in texts if not text.startswith("x-anthropic-billing-header:"))


def loaded_tools(body):
    return [tool for tool in unmarked(body.get("tools") or []) if not tool.get("defer_loading")]


def offered(entry):
    ignored = ("cache_control", "defer_loading")
    return {name: {k: v for k, v in tool.items() if k not in ignored} for name, tool in entry.offered.items()}


def continues(body, earlier):
    return history(body)[: len(earlier["messages"])] == history(earlier)


def assert_faithful(wire, direct):
    """Both are log entries of an emulator: one request as keepwarm sent it, and as the client did."""
    assert offered(wire) == offered(direct)
    theirs = history(direct.body, THINKING)
    inserted = []
    for message in history(wire.body, THINKING):
        if theirs and message == theirs[0]:
            theirs.pop(0)
        else:
            inserted.append(message)
    assert theirs == []
    assert {message["role"] for message in inserted} <= {"system"}
    said = system_text(wire.body) + "\n".join(b.get("text", "") for m in inserted for b in m["content"])
    assert [line for line in system_text(direct.body).splitlines() if line not in said] == []
    assert wire.betas >= direct.betas
    # keepwarm may ask for an error in place of a silent drop, so that it can try to keep the thinking first.
    thinking = json.dumps(direct.body.get("thinking"))
    assert json.dumps(wire.body.get("thinking")) in (thinking, thinking.replace('"drop_block"', '"error"'))
    rewritten = ("tools", "system", "messages", "cache_control", "thinking")
    assert {k: v for k, v in wire.body.items() if k not in rewritten} == {
        k: v for k, v in direct.body.items() if k not in rewritten
    }


def assert_keeps_the_prefix(wire, earlier):
    assert wire.status == 200, wire.error
    assert loaded_tools(wire.body) == loaded_tools(earlier.body)
    assert system_text(wire.body) == system_text(earlier.body)
    assert continues(wire.body, earlier.body)
    assert wire.betas == earlier.betas
    assert wire.usage.read >= earlier.usage.cached
