"""Opening the store that a location names."""

from pathlib import Path

from keepwarm.errors import StoreError
from keepwarm.store import upgrading
from keepwarm.store.base import CHORE_SECONDS, Database


def open_database(location: str, *, create: bool = True) -> Database:
    """`location` is a path or a postgresql:// URL. Commands that only read pass create=False."""
    database = connect_to(location, create=create)
    try:
        if not (create or database.stored_version()):
            raise _no_store(database.name)
        upgrading.make_ready(database)
    except StoreError:
        database.close()
        raise
    if not create:
        database.patience = CHORE_SECONDS
    return database


def connect_to(location: str, *, create: bool = True) -> Database:
    """The store in whatever format it has, which is enough only to look at it or upgrade it."""
    if location.startswith(("postgresql://", "postgres://")):
        try:
            from keepwarm.store.postgres import Postgres
        except ImportError as error:
            raise StoreError("A PostgreSQL store needs its driver: pip install 'keepwarm[postgres]'") from error
        return Postgres(location)
    if ":/" in location[2:] or "password=" in location:  # not quoted, since it may hold a password
        raise StoreError("The state must be a file's path, or a URL that starts with postgresql://.")
    from keepwarm.store.sqlite import SQLite

    try:
        path = Path(location).expanduser()
    except RuntimeError as error:
        raise StoreError(f"There is no home folder to keep {location} in. Set HOME, or name a --state.") from error
    if not (create or path.exists()):
        raise _no_store(str(path))
    return SQLite(path)


def _no_store(name: str) -> StoreError:
    return StoreError(f"There is no store at {name}. Run `keepwarm serve` first, or name one with --state.")
