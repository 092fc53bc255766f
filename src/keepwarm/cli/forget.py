from typing import TYPE_CHECKING

import click

from keepwarm.cli import options
from keepwarm.cli.progress import progress
from keepwarm.errors import KeepwarmError
from keepwarm.text import counted

if TYPE_CHECKING:
    from keepwarm.api.profiles import Profiles
    from keepwarm.store.ledger import Ledger


@click.command("forget")
@click.argument("conversation", required=False)
@click.option("--user", metavar="ID", help="All conversations of this metadata.user_id or keepwarm-user.")
@click.option("--upstream", metavar="URL", help="With --user: an upstream that keepwarm 0.1.0 served the user from.")
@options.state
@options.config
def command(
    conversation: str | None, user: str | None, upstream: str | None, state: str | None, config: str | None
) -> None:
    """Delete a conversation, or all of a user's: ledger rows, recordings, and any text and tools that no other uses.

    CONVERSATION is the id in the keepwarm-conversation header and in the log, or the id of a toolbox's conversation.
    The gateway can keep running, and the daily totals of `keepwarm usage` stay.
    If a conversation goes on afterwards, it misses the cache, and the API may refuse its earlier thinking.

    \b
    Example:
      keepwarm forget 3f9c1a7be02d4c55
      keepwarm forget --user customer-4711
    """
    from keepwarm.settings import Settings, load_settings
    from keepwarm.store.queries import existing_ledger
    from keepwarm.text import printable

    if (conversation is None) == (user is None) or user == "":
        raise click.UsageError("Name either a conversation or a --user.")
    settings = load_settings(config, state=state)
    with progress("Deleting"), existing_ledger(settings.state) as ledger:
        if user:
            upstreams = dict.fromkeys(filter(None, [upstream, settings.upstream, Settings().upstream]))
            outcome = _forget_user(ledger, settings.profiles, user, [*upstreams])
        else:
            outcome = _forget_conversation(ledger, settings.profiles, printable(conversation or ""))
    click.echo(outcome)


def _forget_conversation(ledger: "Ledger", profiles: "Profiles", conversation: str) -> str:
    from keepwarm.analysis.spend.erasing import erase
    from keepwarm.store import chats

    database = ledger.database
    in_toolbox = chats.exists(database, conversation)
    others = chats.sharing_own_tools(database, conversation)
    count = erase(ledger, profiles, [conversation])
    _scrub(ledger)
    if not (count or in_toolbox):
        raise KeepwarmError(f"There is no conversation {conversation} in {database.name}. Check the id and --state.")
    outcome = f"Forgot {conversation} and its {counted(count, 'request')}."
    if others:
        outcome += (
            f"\nTools that it had for itself remain in {', '.join(others)}. A toolbox and the ledger know one "
            "conversation by different ids, so forget its other id too."
        )
    return outcome


def _forget_user(ledger: "Ledger", profiles: "Profiles", user: str, upstreams: list[str]) -> str:
    from keepwarm.analysis.spend.erasing import erase
    from keepwarm.lineage.parents import upstream_secret, user_hash
    from keepwarm.store import users

    database, secret = ledger.database, ledger.secret()
    spellings = [url.rstrip("/") + slash for url in upstreams for slash in ("", "/")]
    secrets = [*users.upstream_secrets(database), *(upstream_secret(secret, url) for url in spellings)]
    hashes = {user_hash(each, user) for each in secrets}
    conversations = users.conversations(database, hashes) + users.conversations_outside_the_ledger(database, hashes)
    count = erase(ledger, profiles, conversations, user)
    users.disown_tools(database, hashes)
    _scrub(ledger)
    caveat = ""
    if older := users.named_without_upstream(database):
        caveat = (
            f"\nkeepwarm 0.1.0 stored {older:,} of the remaining requests that name a user, and did not note their "
            f"upstream. Those that went to {' or '.join(upstreams)} were searched. If it served another upstream, "
            "run this again with --upstream URL."
        )
    if not conversations:
        raise KeepwarmError(f"{database.name} has no conversation of that user. Check the id and --state.{caveat}")
    return f"Forgot {counted(len(conversations), 'conversation')} with {counted(count, 'request')}.{caveat}"


def _scrub(ledger: "Ledger") -> None:
    """It runs even if nothing was found, which finishes an earlier run that was cut short."""
    if not ledger.database.scrub():
        raise KeepwarmError(
            f"It is out of the store, but another program is reading {ledger.database.name}, so copies "
            "remain in its files. Close that program and run this again."
        )
