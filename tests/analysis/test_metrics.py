from itertools import pairwise

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from keepwarm.analysis import metrics
from keepwarm.analysis.pilot import steps
from keepwarm.analysis.pilot.measures import Histogram
from keepwarm.analysis.spend import counters
from keepwarm.emulator import Reply
from keepwarm.engine import Engine
from keepwarm.gateway.server import in_thread
from keepwarm.settings import Settings
from keepwarm.store.retention import expire, forget
from tests.support.site import KEY, MIDNIGHT, MODEL, Agent, tool


def worker(site):
    return metrics.Metrics(site.ledger, site.settings.profiles, lambda: site.now)


def samples(page, name, **labels):
    found = [sample for family in text_string_to_metric_families(page.decode()) for sample in family.samples]
    return [each for each in found if each.name == f"keepwarm_{name}" and labels.items() <= each.labels.items()]


def total(page, name, **labels):
    return sum(sample.value for sample in samples(page, name, **labels))


def test_tokens_equal_what_the_api_billed(site):
    Agent(site).call().call().answer()
    page, billed = worker(site).render(), [entry.usage for entry in site.emulator.requests]
    read = sum(usage.read for usage in billed)
    assert total(page, "tokens_total", kind="read", arm="keepwarm", model=MODEL) == read > 0
    assert total(page, "cache_read_ratio") == pytest.approx(read / sum(usage.prompt for usage in billed))
    assert total(page, "first_output_seconds_count") == total(page, "requests_total") == 3
    assert KEY.encode() not in page and b"secret" not in page


def test_a_task_runs_from_the_users_turn_to_the_final_answer(site):
    Agent(site).call(seconds=10).call(seconds=30).answer().call(seconds=3).answer().call()
    page = worker(site).render()
    assert total(page, "task_seconds_count") == 2
    assert total(page, "task_seconds_sum") == pytest.approx(43, abs=2)
    assert total(page, "task_seconds_bucket", le="30.0") == 1
    assert total(page, "task_percentile_seconds", percentile="99") == pytest.approx(40, rel=0.05)


def test_an_error_belongs_to_the_version_that_the_model_called(site):
    agent = Agent(site).call().call(fails=True)
    agent.tools["search"] = tool("search", 2)  # the request that reports the error already declares version 2
    agent.call(fails=True).call().call("read")
    agent.ask(Reply.error(529, "Overloaded"))  # so its results are sent twice
    agent.answer()
    page = worker(site).render()
    for version, expected in (("1", [2, 1, 0]), ("2", [2, 1, 2])):
        kinds = ("calls", "errors", "retries")
        assert [total(page, f"tool_{kind}_total", tool="search", version=version) for kind in kinds] == expected
    assert total(page, "tool_calls_total", tool="read") == total(page, "failed_requests_total") == 1
    assert total(page, "tool_version_first_output_seconds_count", tool="search", version="1") == 2


def test_workers_agree_whenever_they_are_scraped(site, monkeypatch):
    monkeypatch.setattr(steps, "_LINKS", 2)
    monkeypatch.setattr(steps, "_BATCH", 2)
    eager, agent = worker(site), Agent(site).call()
    slow = Agent(site).call(fails=True).open()
    for _ in range(6):
        agent.call(fails=True)
        eager.render()
    agent.answer()
    assert total(eager.render(), "requests_total") == 9
    site.complete(slow, Reply.text("Late."))
    assert eager.render() == worker(site).render()
    assert total(eager.render(), "task_seconds_count") == 2
    forget(site.database, agent.conversation)
    assert eager.render() == worker(site).render()
    assert total(eager.render(), "requests_total") == 10


def test_a_row_that_commits_after_a_later_one_is_counted(site):
    for _ in range(3):
        Agent(site).answer()
    scraped, (late,) = worker(site), site.database.rows("SELECT * FROM requests WHERE id = 2")
    site.database.rows("DELETE FROM requests WHERE id = 2")
    assert total(scraped.render(), "requests_total") == 2
    site.database.rows(f"INSERT INTO requests VALUES ({', '.join('?' * len(late))})", late)
    assert total(scraped.render(), "requests_total") == 3


def test_counters_never_fall_and_a_task_may_span_midnight(site):
    site.now = MIDNIGHT - 5
    agent = Agent(site).call(seconds=1).call(seconds=1)
    agent.tools["search"] = tool("search", 2)
    pages = [worker(site).render()]
    site.now += 18
    assert not samples(worker(site).render(), "cache_read_ratio")  # It covers the day so far.
    agent.answer()
    pages.append(worker(site).render())
    assert total(pages[-1], "task_seconds_sum") == pytest.approx(20, abs=1)
    assert expire(site.database, 2 * site.now) == 1
    site.now += 100 * 86400
    Agent(site).call().answer()
    pages.append(worker(site).render())
    assert [total(page, "requests_total") for page in pages] == [2, 3, 5]
    for before, after in pairwise(map(counted, pages)):
        assert len(before) > 30 and [key for key in before if after.get(key, -1) < before[key]] == []


def counted(page):
    families = [each for each in text_string_to_metric_families(page.decode()) if each.type != "gauge"]
    return {(each.name, *sorted(each.labels.items())): each.value for family in families for each in family.samples}


def test_a_label_with_endless_values_crowds_out_no_other_and_makes_room_in_time(site, monkeypatch):
    monkeypatch.setattr(counters, "MAX_LABEL_VALUES", 3)
    for number in range(8):
        site.restart(labels=f"team={'ab'[number % 2]},ticket={number},model=m,a.b=1,a-b=2")
        Agent(site, words=5).answer()
    page = worker(site).render()
    assert total(page, "requests_total", team="b", model=MODEL, label_model="m", label_a_DOT_b="1") == 4
    assert {each.labels["ticket"] for each in samples(page, "requests_total")} == {"0", "1", "2", "(other)"}
    site.now += 4 * 86400
    site.restart(labels="ticket=new")
    Agent(site, words=5).answer()
    assert total(worker(site).render(), "requests_total", ticket="new") == 1


def test_the_number_of_series_is_bounded_whatever_the_labels(site, monkeypatch):
    monkeypatch.setattr(counters, "MAX_LABEL_SETS", 4)
    for number in range(40):
        site.restart(labels=f"a={number % 7},b={number % 6}" + (f",name{number}=x" if number > 20 else ""))
        Agent(site, words=5).answer()
    page = worker(site).render()
    assert total(page, "requests_total") == 40 and len(samples(page, "cost_usd_total")) <= 4 + counters.MAX_LABEL_NAMES


def test_labels_are_bounded_and_escaped(site, monkeypatch):
    monkeypatch.setattr(counters, "MAX_TOOL_VERSIONS", 3)
    hostile = 'x"} 1\nkeepwarm_forged 1\\'
    for number in range(6):
        agent = Agent(site, model=f"made-up-{number}").call()
        agent.messages[1]["content"][-1]["name"] = f"{hostile}{number}"
        agent.open().answer(200)
    page = worker(site).render()
    calls = samples(page, "tool_calls_total")
    assert {sample.labels["model"] for sample in calls} == {"(other)"}
    assert len(calls) == 4 and total(page, "tool_calls_total") == 6
    assert not samples(page, "forged") and total(page, "unpriced_requests_total") == 6


@pytest.mark.parametrize("scale", [0.3, 7, 1000])
def test_percentiles_are_within_their_stated_error(scale):
    times = Histogram()
    for number in range(1, 1001):
        times.add(number * scale)
    for percent in (50, 95, 99):
        assert times.percentile(percent) == pytest.approx(percent * 10 * scale, rel=0.025)


def test_the_gateway_serves_it(site):
    with in_thread(Engine(Settings(state=site.state, port=0, upstream="http://127.0.0.1:9"), site.database)) as url:
        response = httpx2.get(f"{url}/metrics", trust_env=False)
    assert response.status_code == 200 and total(response.content, "counting_since_seconds") > 0
