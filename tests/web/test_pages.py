import os
import re
import shutil
import subprocess
import sys
from contextlib import closing, contextmanager

import httpx2
import pytest

from keepwarm.analysis.explain.ledger import explain_ledger
from keepwarm.analysis.explain.report import Report
from keepwarm.emulator import Reply
from keepwarm.errors import KeepwarmError
from keepwarm.store.retention import forget
from keepwarm.web import html, snapshots
from keepwarm.web.dashboard import Dashboard
from tests.support.site import KEY, Agent, keepwarm, tool

HOSTILE = "</style></title><script>document.title='run'</script><img src=x>\u202e"


@pytest.fixture
def agent(site):
    """A carried change, a rebase and a held change, all with markup in them."""
    site.restart(policy={"rules": [{"name": ["wipe"], "action": "hold", "change": ["add"]}]})
    agent = Agent(site).call()
    agent.tools["search"] = tool("search") | {"description": HOSTILE}
    agent.call(fails=True)
    agent.system = agent.system.replace("a receipt", HOSTILE)
    agent.call()
    agent.tools["wipe"] = tool("wipe") | {"description": HOSTILE}
    Agent(site, model=HOSTILE).call().answer()
    return agent.answer()


@contextmanager
def dashboard_process(state):
    command = [sys.executable, "-m", "keepwarm", "dashboard", "--state", state, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+", process.stdout.readline())[0]
        finally:
            process.terminate()


def write(site, path):
    html.write_page(explain_ledger(site.ledger, site.settings.profiles), path, site.ledger)
    return path


def test_the_file_is_whole_private_and_escaped(site, agent, tmp_path):
    page = write(site, tmp_path / "page.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page and not re.search(f"<script|<img|\u202e|https?:|{KEY}|secret order", page)
    assert "The system prompt changed" in page and "keepwarm tools approve wipe 1" in page
    assert set(re.findall(r'href="#([^"]+)"', page)) <= set(re.findall(r' id="([^"]+)"', page))
    assert os.name == "nt" or (tmp_path / "page.html").stat().st_mode & 0o777 == 0o600


def test_a_file_of_nothing_and_a_file_that_cannot_be_written(tmp_path):
    html.write_page(Report.of([]), tmp_path / "page.html")
    assert "No requests yet" in (tmp_path / "page.html").read_text(encoding="utf-8")
    with pytest.raises(KeepwarmError, match="Cannot write"):
        html.write_page(Report.of([]), tmp_path / "absent" / "page.html")


def test_a_file_keeps_the_misses_of_a_conversation_too_long_to_draw(site, agent, tmp_path, monkeypatch):
    monkeypatch.setattr(html, "_MAX_DRAWN_EACH", 1)
    page = write(site, tmp_path / "page.html").read_text(encoding="utf-8")
    assert 'id="c0-2"' in page and 'id="c0-3"' not in page and "1 of 4 are drawn" in page


def test_the_dashboard_keeps_up_with_explain(site, agent, monkeypatch):
    monkeypatch.setattr(snapshots, "_CHUNK", 2)
    with closing(snapshots.Snapshots(site.ledger, site.settings.profiles)) as live:

        def check():
            shown = live.latest(patience=30).overview.report.to_json()
            expected = explain_ledger(site.ledger, site.settings.profiles).to_json()
            for key in ("cost_usd", "saved_usd"):
                assert shown.pop(key) == pytest.approx(expected.pop(key))
            assert shown == expected | {"conversations": []}

        check()
        site.now += 400
        running = agent.open()
        agent.call()
        check()
        site.complete(running, Reply.text("Late."))
        check()
        forget(site.database, agent.conversation)
        check()


def test_a_link_finds_its_request_on_a_later_page(site, agent, monkeypatch):
    monkeypatch.setattr("keepwarm.web.dashboard.PAGE", 2)
    dashboard = Dashboard(site.ledger, site.settings.profiles)
    with closing(dashboard.snapshots):
        dashboard.snapshots.latest(patience=30)
        assert f"id={agent.conversation}&amp;page=2#r-2" in dashboard.page("/", {})[1]
        assert 'id="r-2"' in dashboard.page("/conversation", {"id": agent.conversation, "page": "2"})[1]
        found = dashboard.page("/conversations", {"search": agent.conversation[:8], "page": "x", "order": "?"})[1]
        assert found.count("/conversation?id=") == 1


def test_the_dashboard_only_reads_and_only_for_this_machine(site, agent):
    with dashboard_process(site.state) as url, httpx2.Client(base_url=url, trust_env=False) as client:
        for path in ("/", "/conversations?search=<img>", f"/conversation?id={agent.conversation}", "/tools", "/pilot"):
            response = client.get(path, headers={"sec-fetch-site": "same-origin"})
            assert response.status_code == 200 and not re.search("<script|<img", response.text)
            assert "default-src 'none'" in response.headers["content-security-policy"]
        assert client.get("/conversation?id=%00").status_code == client.get("/state.db").status_code == 404
        assert client.post("/").status_code == 405
        for headers in ({"host": "pages.example"}, {"origin": "https://pages.example"}):
            assert client.get("/", headers=headers).status_code == 403
        assert "another --port" in keepwarm("dashboard", "--state", site.state, "--port", url.rpartition(":")[2]).output


@pytest.fixture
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


@pytest.mark.clients
@pytest.mark.parametrize("live", [False, True])
def test_in_a_browser_the_diff_and_the_versions_are_a_click_away(site, agent, tmp_path, browser, live):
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
    assert len(colours) == 2 and page.title() == "keepwarm"
    assert not complaints and set(fetched) == {"document"}
