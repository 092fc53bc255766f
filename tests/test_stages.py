"""A feature is one stage, and one driver serves every front end."""

import json

import pytest
from msgspec import structs

from keepwarm.emulator import Reply
from keepwarm.engine.stages import BEFORE_SENDING
from tests.support.world import Agent, World


class Shout:
    def whole(self, body):
        return body.replace(b"quiet", b"LOUD!")

    def chunk(self, data, *, is_last):
        return self.whole(data) + b": the end\n\n" * is_last


def shout(services, intent):
    return structs.replace(intent, rewriters=(*intent.rewriters, Shout))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("via", ["engine", "gateway", "middleware"])
def test_a_stage_can_rewrite_the_reply(tmp_path, via, stream):
    with World(tmp_path, via, stages=(*BEFORE_SENDING, shout)) as world:
        world.emulator.script(Reply.text("quiet"))
        body = json.dumps(Agent(world).request() | {"stream": stream}).encode()
        headers = {"x-api-key": "key", "anthropic-version": "2023-06-01"}
        status, _, reply = world.send("/v1/messages", headers, body)
        assert status == 200 and b"LOUD!" in reply and b"quiet" not in reply
        assert reply.endswith(b": the end\n\n") == stream
        assert [row.output_tokens > 0 for row in world.ledger.rows()] == [True]
