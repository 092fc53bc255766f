import click

from keepwarm.cli import options


@click.command("forget")
@click.argument("conversation")
@options.state
@options.config
def command(conversation: str, state: str | None, config: str | None) -> None:
    """Delete a conversation: its ledger rows, its recordings, and any text and tools that no other one uses.

    CONVERSATION is the id in the keepwarm-conversation header and in the log, or the id of a toolbox's conversation.
    The gateway can keep running.
    If the conversation goes on afterwards, it misses the cache, and the API may refuse its earlier thinking.

    \b
    Example:
      keepwarm forget 3f9c1a7be02d4c55
    """
    import math
    from contextlib import closing

    from keepwarm.errors import KeepwarmError
    from keepwarm.settings import load_settings
    from keepwarm.store import chats, retention
    from keepwarm.store.database import open_database
    from keepwarm.text import printable

    conversation = printable(conversation)
    with closing(open_database(load_settings(config, state=state).state, create=False)) as database:
        in_toolbox = chats.exists(database, conversation)
        others = chats.sharing_own_tools(database, conversation)
        count = retention.forget(database, conversation)
        found = bool(count) or in_toolbox
        if not database.scrub(math.inf if found else 0):
            raise KeepwarmError(
                f"{conversation} is out of the store, but another program is reading {database.name}, so copies "
                "remain in its files. Close that program and run this again."
            )
    if not found:
        raise KeepwarmError(f"There is no conversation {conversation} in {database.name}. Check the id and --state.")
    click.echo(f"Forgot {conversation} and its {count} request{'s' * (count != 1)}.")
    if others:
        click.echo(
            f"Tools that it had for itself remain in {', '.join(others)}. A toolbox and the ledger know one "
            "conversation by different ids, so forget its other id too."
        )
