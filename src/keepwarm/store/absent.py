"""What stands in for a store that could not be reached when the gateway started."""

from contextlib import AbstractContextManager
from typing import Any

from keepwarm.errors import StoreError, StoreUnreachable
from keepwarm.store.database import Connection, Database


class Absent(Database):
    """Every call fails at once, so requests are handled as in any other outage."""

    _errors = ()

    def __init__(self) -> None:
        super().__init__("a store that has not been reached yet")

    def _connect(self) -> Any:
        raise StoreUnreachable("The store has not been reached since this gateway started.")

    def transaction(self, **_: Any) -> AbstractContextManager[Connection]:
        return self.reading()

    def has_table(self, connection: Connection, name: str) -> bool:
        return False

    def _failure(self, error: Any) -> StoreError:
        return StoreError(error)

    def _is_locked(self, error: Any) -> bool:
        return False

    def _disown(self, connection: Any) -> None:
        """It never has a connection."""
