import re
from html import unescape

import pytest

from keepwarm.web import pages
from tests.analysis.conftest import site  # noqa: F401


def text_of(page):
    page = re.sub("</?mark>", "", page)
    return " ".join(unescape(re.sub(r"<style>.*</style>|<[^>]*>", " ", page, flags=re.DOTALL)).split())


@pytest.fixture
def read(site, monkeypatch):  # noqa: F811
    """The text of a live page."""
    monkeypatch.setattr(pages, "PATIENCE_SECONDS", 30)
    live = pages.Pages(site.ledger, site.settings, clock=lambda: site.now)

    def read(path, **query):
        read.status, read.html = live.page(path, query)
        return text_of(read.html)

    return read
