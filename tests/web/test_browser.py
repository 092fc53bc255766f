"""The pages in real Chromium, in a phone's window and a laptop's."""

import shutil
from contextlib import closing

import pytest

from keepwarm.emulator import Reply
from tests.support.site import Agent, Site, pilot_day, tool
from tests.web.test_pages import OLDER, agent, dashboard_process, write  # noqa: F401

pytestmark = pytest.mark.clients


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("neither chromium nor google-chrome is on PATH")
    flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
    with (
        playwright.sync_playwright() as driver,
        closing(driver.chromium.launch(executable_path=program, args=flags)) as it,
    ):
        yield it


@pytest.mark.parametrize("live", [False, True])
def test_in_a_browser_the_diff_and_the_versions_are_a_click_away(site, agent, tmp_path, browser, live):  # noqa: F811
    page, complaints, fetched = browser.new_page(), [], []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: fetched.append(request.resource_type))

    def shown():
        page.wait_for_load_state()
        return page.inner_text("main")

    with dashboard_process(site.state) as url:
        page.goto(url if live else write(site, tmp_path / "page.html").as_uri())
        page.get_by_role("link", name=f"request 2 of {agent.conversation}").click()
        assert "Refunds need </style></title><script>" in shown() and "search v2 returned an error" in shown()
        assert "What broke the cache" not in shown()
        page.locator(".chart a:visible").nth(1).click()
        assert "changed at description (v1 to v2)" in page.inner_text("article:visible")
        page.locator(".chart a:visible").nth(0).click()
        assert "search v1" in page.inner_text("aside:visible")
        for view, text in (
            ("Tools", "tools approve wipe 1"),
            ("Pilot", "Too little data"),
            ("Conversations", "unpriced"),
        ):
            page.get_by_role("link", name=view, exact=True).click()
            assert text in shown()
        colours = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            colours.add(page.locator("body").evaluate("body => getComputedStyle(body).backgroundColor"))
    assert len(colours) == 2 and page.title().endswith("keepwarm")
    assert not complaints and set(fetched) == {"document"}


def busy_week(state):
    """Two arms, teams with long names, and a run of 230 requests that misses near its end. Returns that run's id."""
    pilot_day(state, conversations=8, steps=10, words=3000)
    with closing(Site(state)) as site:
        for day, team in enumerate(["pay", "support", "w" * 100, "pay", "support"], start=1):
            site.restart(labels=f"team={team},app=shop")
            for _ in range(day):
                other = Agent(site, 5000, model=OLDER if day % 2 else "claude-opus-5-6").call()
                other.tools["t" * 120] = tool("t" * 120)
                other.call("t" * 120).call("t" * 120, fails=True).answer()
            site.now += 86400
        Agent(site, model="m" * 150).answer()
        site.restart(labels="team=pay", policy={"rules": [{"name": ["wipe"], "action": "hold", "change": ["add"]}]})
        long = Agent(site, 3000)
        for number in range(229):
            if number == 40:
                long.tools["refund"] = tool("refund")
            if number == 90:
                long.ask(Reply.error(529, "Overloaded"))
            if number == 214:
                long.system = long.system.replace("a receipt", "approval")
            if number == 225:
                long.tools["wipe"] = tool("wipe")
            long.call(words=10)
    return long.conversation


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    state = tmp_path_factory.mktemp("week") / "state.db"
    conversation = busy_week(state)
    with dashboard_process(state) as url:
        yield url, conversation


@pytest.fixture(params=[390, 1280])
def page(request, browser):
    with closing(browser.new_page(viewport={"width": request.param, "height": 800})) as page:
        yield page


def is_in_view(page, locator):
    box, window = locator.bounding_box(), page.viewport_size
    return 0 <= box["x"] <= window["width"] - box["width"] and 0 <= box["y"] <= window["height"] - box["height"]


def test_no_page_is_wider_than_the_window_and_each_has_its_own_title(week, page):
    url, conversation = week
    titles = set()
    for path in ("/", "/misses", "/conversations", f"/conversation?id={conversation}&page=2#r-215", "/tools", "/pilot"):
        page.goto(url + path)
        page.wait_for_selector("meta[http-equiv=refresh]", state="detached")
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"], path
        hidden = page.evaluate(
            "[...document.querySelectorAll('.scroll')].filter(e => e.scrollWidth > e.clientWidth).length"
        )
        assert not hidden, path
        assert "`" not in page.inner_text("main") and "-0ms" not in page.inner_text("main")
        titles.add(page.title())
    assert len(titles) == 6


def test_the_overview_opens_on_the_money_and_its_form_filters(week, page):
    page.goto(week[0])
    page.wait_for_selector("meta[http-equiv=refresh]", state="detached")
    assert all(is_in_view(page, card) for card in page.locator(".card").all())
    assert page.locator(".spend rect.spent").count() == 6
    page.get_by_label("Label").fill("team=support")
    page.locator("[name=model]").select_option(OLDER)
    page.get_by_role("button", name="Apply").click()
    assert "on 20 requests" in page.inner_text("h1")
    page.get_by_role("link", name="Conversations", exact=True).click()
    assert "5 conversations" in page.inner_text(".pages")


def test_a_range_a_bar_and_a_heading_can_be_clicked_and_a_command_copied(week, page):
    page.goto(week[0] + "/conversations")
    page.get_by_role("link", name="requests").click()
    assert week[1] in page.locator("tbody tr").first.inner_text()
    page.get_by_role("link", name="Overview").click()
    page.wait_for_selector("meta[http-equiv=refresh]", state="detached")
    page.locator(".spend a").nth(1).click()
    assert "on 8 requests on 2027-01-01" in " ".join(page.inner_text("h1").split())
    page.get_by_role("link", name="All time").click()
    page.wait_for_selector("meta[http-equiv=refresh]", state="detached")
    page.get_by_role("link", name="1 tool change waits").click()
    page.wait_for_selector("meta[http-equiv=refresh]", state="detached")
    page.locator(".held .copy").click()
    assert page.evaluate("getSelection().toString()").startswith("keepwarm tools approve wipe 1")


def test_a_long_run_is_seen_at_a_glance_and_a_linked_request_is_marked(week, page):
    page.goto(f"{week[0]}/conversation?id={week[1]}")
    assert page.locator(".chart a").count() == 230
    assert all(is_in_view(page, page.locator(f".chart .{sign}").last) for sign in ("miss", "failure", "policy"))
    page.get_by_role("link", name="Request 215", exact=True).click()
    assert "system prompt changed" in page.inner_text("article:visible")
    page.goto(f"{week[0]}/conversation?id={week[1]}#r-180")
    frame, bar = page.locator(".cursor:visible rect"), page.locator(".chart .lane").nth(180)
    assert is_in_view(page, frame) and is_in_view(page, page.locator("article:visible h3"))
    assert frame.bounding_box() == pytest.approx(bar.bounding_box(), abs=2.5)


def test_the_keyboard_reaches_the_next_page_and_steps_through_requests(week, page):
    def tab_to(words, most):
        for _ in range(most):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.textContent") == words:
                return page.keyboard.press("Enter")
        raise AssertionError(f"{words} is more than {most} tabs away")

    page.goto(f"{week[0]}/conversation?id={week[1]}")
    with page.expect_navigation():
        tab_to("Next page", 6)
    tab_to("step through them", 8)
    for number in (201, 202):
        tab_to("Next request", 1)
        assert page.inner_text("article:visible h3").startswith(f"Request {number}")
