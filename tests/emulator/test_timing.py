import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2

from keepwarm.emulator import Emulator
from tests.emulator.talk import HI, HOUR, LONG, MARK, Talk

ASK = {"model": "claude-opus-5-6", "max_tokens": 10, "system": LONG, "cache_control": MARK, "messages": [HI]}


def test_simultaneous_requests_each_pay_the_write():
    emulator, all_here = Emulator(), threading.Barrier(40, timeout=20)

    def slow(request):
        all_here.wait()

    emulator.responder = slow
    with emulator.serve() as url, httpx2.Client(headers={"x-api-key": "k"}, timeout=30, trust_env=False) as client:
        with ThreadPoolExecutor(40) as pool:
            list(pool.map(lambda _: client.post(f"{url}/v1/messages", json=ASK), range(40)))
        emulator.responder = None
        client.post(f"{url}/v1/messages", json=ASK)
    assert [(e.usage.written > 0, e.usage.read > 0) for e in emulator.requests] == [(True, False)] * 40 + [
        (False, True)
    ]


def test_a_request_that_arrives_during_the_latency_reads_nothing(monkeypatch):
    api = Talk(latency_seconds=2)
    arrivals = [api.send]
    monkeypatch.setattr("time.sleep", lambda seconds: arrivals and arrivals.pop()())
    api.send()
    assert [entry.usage.read for entry in api.requests] == [0, 0]


def test_an_upstream_may_write_five_minute_entries_for_one_hour_markers():
    api = Talk(honours_1h=False)
    written = api.send(cache_control=HOUR).usage
    assert written.write_5m > written.write_1h == 0
    api.advance(301)
    assert api.send(cache_control=HOUR).usage == written
