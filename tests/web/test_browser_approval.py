"""An operator at a real browser, with a real gateway in front of the emulator."""

import json

import pytest

from tests.gateway.support import Gateway, Upstream
from tests.support.site import MODEL, keepwarm, tool
from tests.web.test_approvals import ALICE, LONG, TEAM, TOKENS
from tests.web.test_browser import browser, page  # noqa: F401
from tests.web.test_pages import dashboard_process

pytestmark = pytest.mark.clients


def test_a_held_tool_is_read_and_approved_and_the_next_request_offers_it(tmp_path, page):  # noqa: F811
    config = tmp_path / "keepwarm.toml"
    tokens = [f'[tokens.{n}]\nsha256 = "{t.sha256}"\noperator = {json.dumps(t.operator)}' for n, t in TOKENS.items()]
    config.write_text("\n".join(tokens), encoding="utf-8")
    policy = {"rules": [{"name": "refund", "action": "hold"}]}
    with Upstream() as upstream, Gateway(upstream, tmp_path, policy=policy) as gateway:

        def offered():
            tools = [tool("search"), tool("refund") | {"description": LONG + "The end."}]
            request = {"model": MODEL, "max_tokens": 9, "tools": tools, "messages": [{"role": "user", "content": "Hi"}]}
            assert gateway.post(request).status == 200
            return "The end." in json.dumps(upstream.emulator.requests[-1].body)

        assert not offered()
        with dashboard_process(gateway.settings.state, "--config", config) as url:
            page.goto(url + "/tools")
            for token in (TEAM, ALICE):
                assert "refund" not in page.inner_text("main")
                page.get_by_label("Operator's token").fill(token)
                page.get_by_role("button", name="Log in").click()
            assert LONG + "The end." in page.inner_text(".held .diff")
            page.get_by_label("Reason").fill("Finance asked for it")
            page.get_by_label("Reason").press("Enter")
            assert not offered()
            page.get_by_role("button", name="Approve").click()
            assert "Approved refund v1" in page.get_by_role("status").inner_text()
            assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]
        assert offered()
        log = json.loads(keepwarm("tools", "log", "refund", "--json", "--state", gateway.settings.state).output)
        decided = [(each["by"], each["reason"]) for each in log if each["outcome"] == "approved"]
        assert decided == [("operator:alice", "Finance asked for it")]
