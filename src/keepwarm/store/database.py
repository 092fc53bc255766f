"""One way to talk to SQLite and PostgreSQL. Queries use `?` and the SQL that both understand."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Protocol

from keepwarm.errors import StoreError

MIGRATIONS = sorted(Path(__file__).with_name("migrations").glob("*.sql"))


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchone(self) -> Any: ...
    def fetchall(self) -> list[Any]: ...
    def fetchmany(self, size: int, /) -> list[Any]: ...


class Connection(Protocol):
    def execute(self, sql: str, parameters: Sequence[Any] = (), /) -> Cursor: ...
    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> object: ...


class Database(ABC):
    """Safe to share between threads. Every failure is a StoreError."""

    name: str  # for messages; holds no password
    dialect: ClassVar[dict[str, str]]  # what `{integer_key}` and `{clustered}` in a migration stand for

    @abstractmethod
    def reading(self) -> AbstractContextManager[Connection]: ...

    @abstractmethod
    def transaction(self, *, exclusive: bool = False) -> AbstractContextManager[Connection]:
        """Commits on leaving. Exclusive transactions run one at a time across all processes."""

    @abstractmethod
    def has_table(self, connection: Connection, name: str) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...

    def never_wait(self) -> bool:
        """Make this thread's calls raise StoreBusy instead of blocking. False if the backend cannot."""
        return False

    def maintain(self) -> None:  # noqa: B027
        """Housekeeping to run in the background every second or so."""

    def rows(self, sql: str, parameters: Sequence[Any] = ()) -> list[Any]:
        with self.reading() as connection:
            return connection.execute(sql, parameters).fetchall()

    def version(self, connection: Connection) -> int:
        if not self.has_table(connection, "keepwarm_schema"):
            return 0
        version: int = connection.execute("SELECT COALESCE(MAX(version), 0) FROM keepwarm_schema").fetchone()[0]
        if version > len(MIGRATIONS):
            raise StoreError(
                f"{self.name} was written by a newer keepwarm (format {version}; this release reads up to "
                f"{len(MIGRATIONS)}). It was left untouched. Upgrade keepwarm, or choose another --state."
            )
        return version

    def migrate(self) -> None:
        with self.reading() as connection:
            if self.version(connection) == len(MIGRATIONS):
                return
        with self.transaction(exclusive=True) as connection:
            done = self.version(connection)
            connection.execute("CREATE TABLE IF NOT EXISTS keepwarm_schema (version INTEGER PRIMARY KEY)")
            for version, path in enumerate(MIGRATIONS[done:], start=done + 1):
                script = path.read_text(encoding="utf-8").format_map(self.dialect)
                for statement in filter(str.strip, script.split(";\n")):
                    connection.execute(statement)
                connection.execute("INSERT INTO keepwarm_schema VALUES (?)", (version,))


def open_database(location: str, *, create: bool = True) -> Database:
    """`location` is a path or a postgresql:// URL. Commands that only read pass create=False."""
    from keepwarm.store.sqlite import SQLite

    database = SQLite(Path(location).expanduser(), create=create)
    database.migrate()
    return database
