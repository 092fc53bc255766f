from contextlib import contextmanager

from keepwarm.store.base import MIGRATIONS


@contextmanager
def as_release_with_format(version):
    """Meanwhile keepwarm knows no later migration."""
    later = MIGRATIONS[version:]
    del MIGRATIONS[version:]
    try:
        yield
    finally:
        MIGRATIONS.extend(later)
