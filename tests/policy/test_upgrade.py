"""The versions and decisions of a store of format 2 mean the same after it is migrated."""

from contextlib import closing
from pathlib import Path

import pytest

from keepwarm.errors import KeepwarmError
from keepwarm.policy.governor import Governor
from keepwarm.settings import Settings
from keepwarm.store import versions
from keepwarm.store.database import open_database
from tests.policy.test_review import Client, tool
from tests.store.conftest import cluster, state  # noqa: F401
from tests.support.formats import as_release_with_format

ROWS = Path(__file__).with_name("decided-in-format-2.sql").read_text().splitlines()[1:]


def test_versions_and_decisions_survive(state):  # noqa: F811
    with as_release_with_format(2), closing(open_database(state)) as old, old.transaction() as connection:
        for row in ROWS:
            connection.execute(row)
    with closing(open_database(state)) as database:
        statuses = {}
        for each in versions.versions(database):
            statuses.setdefault(each.name, []).append(each.status)
        assert statuses == {
            "back": ["approved", "rolled back"],
            "deployed": ["approved", "rolled back"],
            "gone": ["rejected"],
            "held": ["allowed", "held"],
            "later": ["allowed", "allowed"],
            "shared": ["allowed", "allowed"],
        }
        assert len(versions.history(database)) == sum("tool_log" in row for row in ROWS)
        assert versions.history(database, "back")[-1].reason == "it broke"

        versions.rollback(database, "later", by="operator")
        with pytest.raises(KeepwarmError, match="ambiguous"):
            versions.rollback(database, "shared", by="operator")
        rules = [{"name": "held", "change": "description", "action": "hold"}]
        governor = Governor(database, Settings(policy={"rules": rules}))
        for name in ("back", "deployed", "held", "later"):
            assert Client(governor, "a-0", f"new {name}").send(tool(name, "two")) == [tool(name).digest]
        assert Client(governor, "a-0").send(tool("gone")) == []
        versions.approve(database, "held", by="operator")
        assert Client(governor, "a-0").send(tool("held", "two")) == [tool("held", "two").digest]

        # A named application's queries run on both kinds of store too.
        for description in ("one", "two"):
            Client(governor, "a-0", description).send(tool("named", description), app="shop")
        versions.rollback(database, "named", by="operator", app="shop")
        assert Client(governor, "b-0").send(tool("named", "two"), app="shop") == [tool("named").digest]
