import json
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from keepwarm.analysis.rehearsal import Rehearsal, temporary_store
from keepwarm.policy.webhook import outbox
from keepwarm.store import versions
from keepwarm.toolbox import Toolbox
from tests.analysis.test_metrics import total, worker
from tests.support.site import Agent, Site, tool

POLICY = {"rules": [{"name": "wipe*", "action": "hold"}]}


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.may_answer.wait(10)
        self.server.posts.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hook():
    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.posts, server.status, server.may_answer = [], 204, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/secret-path"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def site(tmp_path, hook):
    with closing(Site(tmp_path / "state.db", policy=POLICY, webhook=hook.url, labels="app=shop")) as site:
        yield site


def ask_for(site, name, user="ann"):
    agent = Agent(site, metadata={"user_id": user})
    agent.tools[name] = tool(name)
    agent.call().answer()


def delivered(hook):
    hook.may_answer.set()
    outbox.wait(10)
    return hook.posts


def test_a_hold_is_posted_once_for_all_users_and_replicas_and_no_request_waits(site, hook):
    with closing(Site(site.state, policy=POLICY, webhook=hook.url)) as replica:
        for gateway, user in ((site, "ann"), (site, "bob"), (replica, "cy"), (replica, "ann")):
            ask_for(gateway, "wipe", user)
    assert hook.posts == []
    [post], [held] = delivered(hook), versions.held(site.database)
    assert (post["name"], post["version"], post["digest"], post["app"]) == ("wipe", 1, held.digest, "shop")
    assert tool("wipe")["description"] not in json.dumps(post)
    assert total(worker(site).render(), "held_tools") == 1
    versions.approve(site.database, "wipe", by="operator:ann")
    ask_for(site, "wipe", "dee")
    assert len(delivered(hook)) == 1 and total(worker(site).render(), "held_tools") == 0


def test_a_failing_webhook_is_logged_without_its_url_and_the_next_hold_is_still_posted(site, hook, caplog):
    hook.status = 500
    ask_for(site, "wipe")
    ask_for(site, "wipe_all")
    assert [post["name"] for post in delivered(hook)] == ["wipe", "wipe_all"]
    assert "wipe is held (status 500)" in caplog.text and "secret-path" not in caplog.text


def test_a_toolbox_posts_its_holds(tmp_path, hook):
    def wipe() -> str:
        """Wipe it."""
        return ""

    config = tmp_path / "keepwarm.toml"
    config.write_text(f'webhook = "{hook.url}"\n[[policy.rules]]\naction = "hold"', encoding="utf-8")
    with Toolbox(state=str(tmp_path / "box.db"), config=config) as box:
        box.add(wipe)
        assert box.conversation().tools([]) == []
    assert [(post["name"], post["by"]) for post in delivered(hook)] == [("wipe", "code")]


def test_a_rehearsal_posts_nothing(site, hook):
    with temporary_store() as store:
        site.engine = Rehearsal(site.settings, store).engine
        ask_for(site, "wipe")
        assert versions.held(store) and delivered(hook) == []
