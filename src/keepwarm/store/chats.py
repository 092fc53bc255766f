"""What a toolbox keeps of each of its conversations: its memory, and the changes that it made for itself."""

import time

from keepwarm.store.base import Database
from keepwarm.store.versions.owners import IS_CONVERSATION


def save_memory(database: Database, conversation: str, state: str) -> None:
    with database.transaction() as connection:
        connection.execute(
            """INSERT INTO toolbox_conversations (id, state, seen) VALUES (?, ?, ?)
            ON CONFLICT (id) DO UPDATE SET state = excluded.state, seen = excluded.seen""",
            (conversation, state, time.time()),
        )


def load_memory(database: Database, conversation: str) -> str | None:
    rows = database.rows("SELECT state FROM toolbox_conversations WHERE id = ?", (conversation,))
    return str(rows[0][0]) if rows else None


def add_step(database: Database, conversation: str, app: str, change: str, step: str) -> None:
    """Append a step. An earlier one for the same `change` gives way to it."""
    with database.transaction(exclusive=True, durable=True) as connection:
        connection.execute(
            """INSERT INTO toolbox_steps (conversation, app, change, position, step, at)
            SELECT ?, ?, ?, COALESCE(MAX(position), 0) + 1, ?, ? FROM toolbox_steps
            WHERE conversation = ? ON CONFLICT (conversation, app, change)
            DO UPDATE SET position = excluded.position, step = excluded.step, at = excluded.at""",
            (conversation, app, change, step, time.time(), conversation),
        )


def steps_after(database: Database, conversation: str, app: str, position: int) -> list[tuple[int, str, str]]:
    """The position, change and step of each, in order. Those from before the application was named count too."""
    return database.rows(
        """SELECT position, change, step FROM toolbox_steps WHERE conversation = ? AND app IN ('', ?) AND position > ?
        ORDER BY position""",
        (conversation, app, position),
    )


def exists(database: Database, conversation: str) -> bool:
    sql = "SELECT 1 FROM toolbox_conversations WHERE id = ? UNION SELECT 1 FROM toolbox_steps WHERE conversation = ?"
    return bool(database.rows(sql, (conversation, conversation)))


def sharing_own_tools(database: Database, conversation: str) -> list[str]:
    """The other conversations that have logged a tool which this one has, and which no toolbox gives to everyone.

    A toolbox and the ledger know one conversation by different ids, so its other id is among these.
    """
    return database.column(
        f"""SELECT DISTINCT other.conversation FROM tool_log this JOIN tool_log other ON other.digest = this.digest
        WHERE this.conversation = ? AND other.conversation NOT IN ('', this.conversation)
        AND (other.actor = 'client') <> (this.actor = 'client')
        AND EXISTS (SELECT 1 FROM tool_owners o WHERE o.digest = this.digest AND {IS_CONVERSATION})
        ORDER BY 1 LIMIT 10""",
        (conversation,),
    )
