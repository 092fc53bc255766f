"""What the live pages must give someone who is to act: the right period, the whole evidence, and the exact change."""

import json
import re
import threading
import tomllib
from html import unescape
from urllib.parse import parse_qsl, urlsplit

import pytest

from keepwarm.analysis.figures import dollars
from keepwarm.store.retention import forget
from keepwarm.web import jobs, pages
from keepwarm.web.chart import Chart, round_ticks
from tests.support.site import Agent, keepwarm, tool
from tests.web.test_pages import OLDER

HOUR, DAY = 3600, 86400


def follow(read, pattern):
    """Open the first link that matches."""
    url = urlsplit(unescape(re.search(pattern, read.html)[1]))
    return read(url.path, **dict(parse_qsl(url.query)))


@pytest.fixture
def week(site):
    """A conversation of two requests every 16 hours, for nine days. Returns when each began."""
    began = {}
    for number in range(14):
        site.restart(labels=f"team={'pay' if number % 3 else 'risk'}")
        now = site.now
        began[Agent(site, words=50 * (number + 1)).call().answer().conversation] = now
        site.now += 16 * HOUR - 32
    return began


def test_a_range_is_the_commands_and_the_heading_names_it(site, week, read):
    for age, seconds, words in (("7d", 7 * DAY, "in the last 7 days"), ("24h", DAY, "in the last 24 hours")):
        since = str(site.now - seconds)
        [usage] = json.loads(keepwarm("usage", "--since", since, "--json", "--state", site.state).stdout)
        heading = f"${usage['cost_usd']:.4f} spent on {usage['requests']} requests {words}"
        assert heading in read("/", **{"from": age})
        assert f" {usage['requests'] // 2} conversation" in read("/conversations", **{"from": age})
    assert "on 28 requests over all time" in read("/")
    period = {"from": "2026-12-31 01:00:01 UTC", "to": "2026-12-31T17:00:01"}
    assert "on 2 requests from 2026-12-31 01:00:01 to 2026-12-31 17:00:01 (UTC)" in read("/", **period)


def test_a_bar_opens_its_day_and_then_its_hour(week, read):
    read("/")
    assert "on 4 requests on 2026-12-31 (UTC)" in follow(read, r'<a href="([^"]*)" tabindex="-1">')
    assert "on 2 requests from 2026-12-31 01:00 to 2026-12-31 02:00" in follow(
        read, r'<a href="([^"]*)" tabindex="-1">'
    )


def test_a_chart_spans_the_chosen_period_and_a_short_one_is_drawn_by_the_minute(site, read):
    agent = Agent(site).call(seconds=600).call(seconds=600)
    assert "Dollars per minute" in read("/") and read.html.count('<rect class="spent"') == 2
    assert "on 1 request from 2026-12-31 01:00 to 2026-12-31 01:01" in follow(read, r'<a href="([^"]*)" tabindex="-1">')
    assert re.search("Dollars per hour.*Dec 30 01:00", read("/", **{"from": "24h"}))
    assert re.search("Dollars per day.*Dec 24", read("/", **{"from": "7d"}))
    assert "on 2 requests" in read("/", **{"from": "99999999d", "to": "9999-12-30"})
    forget(site.database, agent.conversation)
    assert "Dollars per day" in read("/")


def test_axes_have_round_figures_that_take_in_the_data():
    assert round_ticks(0, 1.6) == [0, 0.5, 1, 1.5, 2] and round_ticks(-3, 40) == [-10, 0, 10, 20, 30, 40]
    chart = Chart("day", [], round_ticks(-0.001, 0.004))
    assert [*map(chart.tick_label, chart.ticks)][:3] == ["-$0.001", "$0.000", "$0.001"]


def test_tables_sort_both_ways(week, read):
    def teams(**query):
        return re.findall("pay|risk", read("/", **query).partition("By team")[2])[:2]

    assert teams(order="requests") == teams(order="name") == ["pay", "risk"] == teams(order="-requests")[::-1]
    read("/conversations")
    dearest_first = follow(read, r'href="([^"]*)">spent<')
    cheapest_first = follow(read, r'href="([^"]*)">spent<')
    assert sorted(week, key=cheapest_first.index) == sorted(week, key=dearest_first.index)[::-1]
    assert sorted(week, key=read("/conversations", order="-recent").index) == [*week]


def test_a_filter_in_force_can_be_taken_off_by_itself(week, read):
    assert "on 6 requests in the last 7 days" in read("/", label="team=risk", **{"from": "7d"})
    assert "on 10 requests over all time" in follow(read, r'href="([^"]*)" title="Remove this filter"')


def test_bad_input_keeps_the_form_and_gets_a_hint(week, read):
    for path in ("/", "/misses", "/conversations", "/tools", "/pilot"):
        for name, value, hint in (("label", "team", "Write it as team=pay"), ("to", "31.1.27", "is not a time")):
            assert hint in read(path, **{name: value}) and read.status == 400
            assert f'name="{name}" value="{value}"' in read.html
    assert "ends before it begins" in read("/", **{"from": "1d", "to": "2d"})
    assert "No requests match" in read("/", **{"from": "9999-12-31 23:59:59"})
    second = [*week][1]
    for pasted in ("2026-12-31 17:00:02 UTC", "2026-12-31T18:00+01:00"):
        assert " 1 conversation " in read("/conversations", search=pasted) and second in read.html
    page = read("/conversations", page="99")
    assert "There is no page 99" in page and second in page


def test_a_changed_tool_is_shown_whole_and_leads_to_its_version(site, read):
    agent = Agent(site, words=6000, model=OLDER).call()
    long = "Finds an order. " * 30
    schema = {"type": "object", "required": ["id"], "properties": {"id": {"type": "string"}}}
    agent.tools["search"] = tool("search") | {"description": long + "Never guess.", "input_schema": schema}
    agent.call()
    for path in ("/misses", "/conversation"):
        page = read(path, id=agent.conversation)
        assert page.count(long + "Never guess.") == 1 and '"required"' in page and "<mark>" in read.html
        assert "tool search changed at description, input_schema" in page
    assert "search v2" in follow(read, r'href="([^"]*)">Open this version')


def test_repeated_misses_and_changes_are_grouped(site, read):
    for _ in range(5):
        agent = Agent(site, words=6000).call()
        agent.system = agent.system.replace("a receipt", "a signature")
        agent.tools["search"] = tool("search", 2)
        agent.call()
    page = read("/misses")
    assert re.search(r"(\d) misses in \1 conversations", page) and read.html.count('class="diff"') == 1
    history = read("/tools").partition("History")[2]
    assert history.count("new description") == 1 and "5 conversations" in history


def test_edits_of_one_line_are_a_group_whatever_they_say(site, read):
    agent = Agent(site, words=6000)
    rules = agent.system
    for name in ("Ann", "Bob", "Cy", "Di"):
        agent.system = f"The customer is {name}.\n{rules}"
        agent.call()
    page = read("/misses")
    assert "3 misses in 1 conversation" in page and read.html.count('class="cause group"') == 1
    assert "lost to 3 misses" in follow(read, r'href="([^"]*)">The system prompt changed')


def test_failed_calls_and_the_history_sort(site, read):
    agent = Agent(site)
    for name in ("search", "read", "search"):
        agent.call(name, fails=True)
    agent.answer()

    def tools(path, order):
        return re.findall(r"(search|read) v1", read(path, order=order).rpartition("History")[2])

    assert tools("/calls", "when") == ["search", "read", "search"]
    assert tools("/calls", "tool") == ["read", "search", "search"] == tools("/calls", "-tool")[::-1]
    assert tools("/tools", "tool") == ["read", "search"] == tools("/tools", "-tool")[::-1]


def test_the_pages_use_no_codes_and_credit_keepwarm_only_with_what_it_did(site, read):
    for holdout in (0, 100):
        site.restart(holdout=holdout)
        agent = Agent(site, words=6000, cache_control=None).call()
        agent.system += " Always."
        agent.tools["refund"] = tool("refund")
        agent.call()
        assert ("keepwarm marked" in read("/conversation", id=agent.conversation)) == (not holdout)
        for path in ("/", "/misses", "/conversations", "/conversation", "/tools", "/pilot"):
            assert not re.findall(
                r"\b(?:system|tool|history|no)_(?:changed|added|marker)", read(path, id=agent.conversation)
            )


def test_the_tools_page_follows_its_filters_and_links_a_failed_call_to_its_request(site, read):
    for app in ("shop", "bank"):
        site.restart(labels=f"app={app}", policy={"rules": [{"name": "wipe*", "action": "hold"}]})
        agent = Agent(site)
        agent.tools = {name: tool(name) for name in (f"{app}_pay", f"wipe_{app}")}
        agent.call(f"{app}_pay").call(f"{app}_pay", fails=True).answer()
    page = read("/tools", label="app=bank")
    assert "wipe_bank" in page and "wipe_shop" not in page and "shop_pay" not in page
    assert "1 tool change waits" in read("/", label="app=bank") and "2 tool changes wait" in read("/")
    assert "follow only the app label" not in page and "follow only the app label" in read("/tools", model=OLDER)
    assert "No tool call failed" in read("/calls", model=OLDER)
    read("/calls", label="app=bank")
    opened = follow(read, f'href="([^"]*#r-1)">request 1 of {agent.conversation}')
    request = re.search('<article id="r-1">.*?</article>', read.html, re.DOTALL)[0]
    assert "The reply called bank_pay v1, and that call failed" in request and opened.count("The reply called") == 1


def test_an_expiry_in_the_holdout_gets_no_setting(site, read):
    site.restart(holdout=100)
    agent = Agent(site, words=6000).call()
    site.now += 600
    agent.call()
    for path in ("/misses", "/conversation"):
        page = read(path, id=agent.conversation)
        assert "The cache expired" in page and "held out" in page and "ttl" not in page


def test_the_advice_is_the_commands_with_the_text_to_paste(site, read):
    for _ in range(3):
        agent = Agent(site, words=6000, metadata={"user_id": "ann"})
        rules = agent.system
        for number in range(4):
            agent.system = f"Open orders: {number}\n{rules}"
            agent.call()
    first = json.loads(keepwarm("advise", "--json", "--state", site.state).stdout)["advice"][0]
    assert f"Would have saved about {dollars(first['saves_usd'])}" in read("/").partition("Dollars per")[0]
    assert "system_changed" not in read("/")
    pasted = unescape(re.search('<pre class="copy">(.*?)</pre>', read.html, re.DOTALL)[1])
    assert tomllib.loads(pasted) == first["settings"] != {} and "keepwarm.toml" in read.html
    assert "follows only the label filter" in read("/", arm="keepwarm") and "follows only" not in read("/")


def test_advice_that_is_behind_the_ledger_says_that_it_is_a_sample(site, read, monkeypatch):
    monkeypatch.setattr(jobs, "_RESTS", 1e9)
    agent = Agent(site).call().call()
    assert "This is what keepwarm advise says of 2 requests" in read("/")
    agent.call()
    assert re.search("spent on 3 requests.*from a sample of 2 recent requests", read("/"))


def test_the_figures_do_not_wait_for_the_advice(site, week, read, monkeypatch):
    may_finish, advise = threading.Event(), jobs.advise_ledger
    monkeypatch.setattr(jobs, "advise_ledger", lambda *given, **named: may_finish.wait(30) and advise(*given, **named))
    monkeypatch.setattr(pages, "_SMALL_LEDGER", 10)
    monkeypatch.setattr(jobs, "NEWEST", 10)
    assert re.search("spent on 28 requests.*Working out the advice.*Dollars per day", read("/"))
    may_finish.set()
    assert "The advice is from a sample" in follow(read, 'content="1; url=([^"]*)"') and 'refresh"' not in read.html
