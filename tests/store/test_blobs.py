import pytest

from keepwarm.errors import StoreError
from keepwarm.store import blobs


def test_a_branch_whose_children_changed_places_is_reported(make_world):
    """Every piece is still there and whole, so only the branch's own digest can tell."""
    database = make_world().ledger.database
    first, second = blobs.leaf(b"Allowed:"), blobs.leaf(b"Forbidden:")
    tree = blobs.branch([first, second])
    with database.transaction() as connection:
        blobs.put(connection, b"holder", [tree])
        assert blobs.get(connection, tree.digest).content() == b"Allowed:Forbidden:"
        connection.execute("UPDATE blobs SET data = ? WHERE digest = ?", (second.digest + first.digest, tree.digest))
    with database.reading() as connection, pytest.raises(StoreError, match="altered"):
        blobs.get(connection, tree.digest)
