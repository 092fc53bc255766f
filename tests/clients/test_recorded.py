"""Requests from the test suites of other projects, through the engine and beside it."""

import json

from bench.calibration import DROPPED_BETAS
from keepwarm.emulator import Emulator, Reply
from keepwarm.engine import Call, Engine, Whole, endpoint_of, run_blocking
from keepwarm.settings import Settings
from keepwarm.store.database import open_database
from tests.clients.support import assert_faithful


def through(engine, emulator, path, headers, raw):
    endpoint, model = endpoint_of("POST", path.partition("?")[0])

    def send(wire):
        response = emulator.handle("POST", path, headers | {"anthropic-beta": ",".join(wire.betas)}, wire.body)
        return Whole.recorded(response.status, response.body)

    call = Call(raw, headers, "https://upstream.test", "anthropic", endpoint, model)
    return run_blocking(engine, call, send)[0].exchange


def test_every_recorded_request_is_sent_faithfully_and_refused_no_more_often(shared_data, tmp_path, caplog):
    engine = Engine(Settings(), open_database(str(tmp_path / "state.db")))
    actions = []
    for path in sorted((shared_data / "recorded").glob("*.jsonl")):
        upstream, beside = (Emulator(accepts_foreign_signatures=True) for _ in range(2))
        for number, line in enumerate(path.read_text().splitlines()):
            request, response = (json.loads(line)[key] for key in ("request", "response"))
            # Thinking would be signed anew, while the next request echoes the real signature.
            content = [block for block in response["body"].get("content", ()) if "thinking" not in block["type"]]
            upstream.responder = beside.responder = lambda _, content=content: Reply(content) if content else None
            headers = {"anthropic-beta": DROPPED_BETAS, **request["headers"], "x-api-key": path.stem}
            raw = json.dumps(request["body"]).encode()
            beside.handle("POST", request["path"], headers, raw)
            sent = len(upstream.requests)
            exchange = through(engine, upstream, request["path"], headers, raw)
            wire, direct, where = upstream.requests[-1], beside.requests[-1], f"{path.stem}:{number}"
            assert exchange.action != "passed", (where, exchange.reason)
            assert wire.status == direct.status, (where, wire.error)
            if direct.status == 200:
                assert len(upstream.requests) == sent + 1, (where, upstream.requests[sent].error)
                assert_faithful(wire, direct)
            actions.append(exchange.action)
    assert [record.getMessage() for record in caplog.records if record.levelname != "INFO"] == []
    assert len(actions) > 700
    assert {"new", "unchanged", "marked", "rebased"} <= set(actions)
