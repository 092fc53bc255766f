import json
from contextlib import closing

import pytest

from keepwarm.analysis.metrics import Metrics
from keepwarm.web import pages
from tests.analysis.replay.test_replay import record, replay
from tests.analysis.test_metrics import total
from tests.store.cluster import PASSWORD
from tests.store.conftest import cluster  # noqa: F401
from tests.support.site import Site, keepwarm


def test_every_report_reads_postgresql(cluster, monkeypatch):  # noqa: F811
    with closing(Site(cluster.new_store())) as site:
        agent, metrics = record(site), Metrics(site.ledger, site.settings.profiles, lambda: site.now)
        running = agent.open()
        assert total(metrics.render(), "requests_total") == 6
        site.complete(running, None)
        assert total(metrics.render(), "requests_total") == 7
        assert replay(site, agent)["identical"] == 7
        compared = keepwarm("compare", site.state, "--json").output
        measures = {each["measure"]: each for each in json.loads(compared)["measures"]}
        cost = measures["cost per conversation"]["second"]["value"]
        assert cost == pytest.approx(sum(row.cost_usd for row in site.ledger.rows())) and PASSWORD not in compared
        monkeypatch.setattr(pages, "PATIENCE_SECONDS", 30)
        live, query = pages.Pages(site.ledger, site.settings), {"id": agent.conversation, "search": "CLAUDE"}
        for path in ("/", "/conversations", "/conversation", "/tools", "/misses"):
            status, page = live.page(path, query | {"from": "2026-01-01", "arm": "keepwarm"})
            assert status == 200 and agent.conversation in page and PASSWORD not in page
