"""Starting while the database is away."""

import pytest

from keepwarm.errors import StoreError, StoreUnreachable
from keepwarm.store.database import open_database
from tests.store.cluster import PASSWORD, free_port


def test_an_outage_is_told_from_a_wrong_setting(cluster, tmp_path):
    def is_outage(url):
        with pytest.raises(StoreError) as caught:
            open_database(url)
        return isinstance(caught.value, StoreUnreachable)

    right, closed = cluster.url(), free_port()
    wrong_password = right.replace(PASSWORD, "wrong")
    assert is_outage(cluster.url(port=closed))
    assert is_outage(f"postgresql:///keepwarm?host={tmp_path}")
    assert not is_outage(wrong_password)
    assert not is_outage(wrong_password.replace("/postgres", f",127.0.0.1:{closed}/postgres"))
    assert not is_outage(right.replace(f":{PASSWORD}", ""))
    assert not is_outage(cluster.url("absent"))
    assert not is_outage(f"{right}?sslmode=require")
    assert not is_outage(f"{right}?sslmode=maybe")
    assert not is_outage(f"{right}?connect_timeout=soon")
