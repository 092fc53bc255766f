import zlib
from contextlib import suppress

TABLES = ("requests", "marks", "blobs", "holds", "tool_versions", "tool_owners", "tool_log")
TABLES += ("conversation_totals", "misses", "tool_set_members")


def counts(database):
    return {table: database.rows(f"SELECT COUNT(*) FROM {table}")[0][0] for table in TABLES}


def dump(database):
    """Every value in the store, decompressed."""
    values = []
    for table in (*TABLES, "secrets", "toolbox_conversations", "toolbox_steps", "daily_totals", "bookmark"):
        for value in (value for row in database.rows(f"SELECT * FROM {table}") for value in row):
            value = value if isinstance(value, bytes) else str(value).encode()
            with suppress(zlib.error):
                value = zlib.decompress(value)
            values.append(value)
    return b"\n".join(values)
