"""`keepwarm tools`: which version of each tool is in force, who changed it, and the operator's say."""

import getpass
import json
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from datetime import UTC, datetime
from functools import wraps
from typing import Any

import click
import msgspec

from keepwarm.analysis.tool_changes import compared_with, whole_change
from keepwarm.analysis.tool_decisions import Verb, decide
from keepwarm.cli import options
from keepwarm.cli.progress import progress
from keepwarm.errors import KeepwarmError
from keepwarm.settings import load_settings
from keepwarm.store import versions
from keepwarm.store.base import Database
from keepwarm.store.database import open_database
from keepwarm.text import printable

_Output = tuple[Any, Iterable[str]]  # as JSON, and as lines of text
_number = click.IntRange(min=1)
_limit = click.option("--limit", type=_number, default=1000, show_default=True, help="Show this many of the newest.")


@click.group("tools")
def command() -> None:
    """List, approve and roll back tool versions. Decisions apply from a running gateway's next request.

    \b
    Example:
      keepwarm tools list
      keepwarm tools diff mcp__files__read_file
      keepwarm tools approve mcp__files__read_file 2 --reason "only fixes a typo"
    """


def _on_the_store(action: Callable[..., _Output]) -> Callable[..., None]:
    @click.option("--app", default="", metavar="NAME", help="Only this application, as its `app` label names it.")
    @options.state
    @options.config
    @options.as_json
    @wraps(action)
    def run(state: str | None, config: str | None, as_json: bool, app: str, **arguments: Any) -> None:
        location = load_settings(config, state=state).state
        with progress("Working in the store"), closing(open_database(location, create=False)) as database:
            data, lines = action(database, printable(app), **arguments)
        if as_json:
            options.print_json(data)
        else:
            click.echo("\n".join(map(printable, lines)))

    return run


@command.command("list", epilog="Example: keepwarm tools list --conversation 3f9c1a7be02d4c55 --request 40")
@click.argument("name", required=False)
@click.option("--conversation", metavar="ID", help="Show what was in force in it. A toolbox's id works too.")
@click.option("--request", type=click.IntRange(min=0), metavar="N", help="At this request, from 0. [default: last]")
@_on_the_store
def list_(database: Database, app: str, name: str | None, conversation: str | None, request: int | None) -> _Output:
    """Show each tool's latest version and any that are held, or all versions of NAME."""
    if conversation is not None:
        return _in_force(database, name, conversation, request)
    if request is not None:
        raise click.UsageError("--request needs --conversation.")
    apps = versions.applications(database)
    if name is None:
        every = versions.versions(database, app=app)
        shown = {*({each.name: each.digest for each in every} | versions.current(database, app)).values()}
        for other in () if app else {each for names in apps.values() for each in names}:
            shown.update(versions.current(database, other).values())
        found = [each for each in every if each.status == "held" or each.digest in shown]
    else:
        found = versions.known_versions(database, name, app)
    rows = [
        (
            each.name,
            each.version,
            each.status,
            each.digest[:12],
            _when(each.created),
            ",".join(apps.get(each.digest, ())),
        )
        for each in found
    ]
    lines = _table(("name", "version", "status", "digest", "first seen (UTC)", "app"), rows)
    if any(each.status == "held" for each in found):
        lines += ["", "For what is held: keepwarm tools diff NAME, then approve or reject NAME VERSION."]
    return [msgspec.structs.asdict(each) | {"apps": apps.get(each.digest, [])} for each in found], lines


def _in_force(database: Database, name: str | None, conversation: str, request: int | None) -> _Output:
    from keepwarm.analysis.tool_calls import ledger_conversations
    from keepwarm.store.ledger import Ledger

    ledger = Ledger(database)
    names = ledger_conversations(database, conversation)
    if request is not None and len(names) > 1:
        raise KeepwarmError(f"Its history was replaced, so --request needs one of these ids: {', '.join(names)}.")
    conversation = names[-1]
    requests = ledger.conversation(conversation)
    if request is not None and request >= len(requests):
        raise KeepwarmError(f"That conversation has requests 0 to {len(requests) - 1}, so there is no {request}.")
    row = requests[-1 if request is None else request]
    if row.tools is None:
        raise KeepwarmError(f"That request passed through unread, so its tools are unknown: {printable(row.reason)}")
    found: list[dict[str, Any]] = []
    for tool in ledger.tools_in_force(row):
        if name in (None, tool.name):
            entry = versions.allowed_by(database, tool.digest, conversation, until=row.started)
            version = versions.number(database, tool.name, tool.digest)
            allowed = {"by": entry and entry.by, "reason": entry and entry.reason}
            named = {"name": tool.name, "version": version, "digest": tool.digest}
            found.append(named | allowed | {"definition": json.loads(tool.definition)})
    rows = [(each["name"], each["version"], each["digest"][:12], each["by"], each["reason"]) for each in found]
    return found, _table(("name", "version", "digest", "allowed by", "why"), rows)


@command.command(epilog="Example: keepwarm tools calls refund --failed --since 7d")
@click.argument("name", required=False)
@click.option("--failed", is_flag=True, help="Only the calls whose result was marked as an error.")
@click.option("--conversation", metavar="ID", help="Only this conversation, the ledger's or a toolbox's.")
@options.since
@_limit
@_on_the_store
def calls(
    database: Database,
    app: str,
    name: str | None,
    failed: bool,
    conversation: str | None,
    since: str | None,
    limit: int,
) -> _Output:
    """List tool calls, each with the version that was in force when the model made it."""
    from keepwarm.analysis.spend.usage import read_moment
    from keepwarm.analysis.tool_calls import ledger_conversations, newest_calls
    from keepwarm.store.ledger import Ledger
    from keepwarm.store.spending import Selection

    start = None if since is None else read_moment(since, time.time())
    selection = Selection({"app": app} if app else {}, since=start)
    names = [] if conversation is None else ledger_conversations(database, conversation)
    found = newest_calls(Ledger(database), selection, limit + 1, failed=failed, name=name, conversations=names)
    if len(found) > limit:
        click.echo(f"These are the newest {limit:,}. Raise --limit for more.", err=True)
    elif name is not None and not found:
        versions.known_versions(database, name, app)  # A mistyped name must not look like a tool that never fails.
    found = found[:limit][::-1]
    rows = [
        (
            _when(each.at),
            each.name,
            each.version,
            each.digest and each.digest[:12],
            "failed" if each.failed else "ok",
            each.app,
            each.conversation,
            str(each.request),
        )
        for each in found
    ]
    return found, _table(("time (UTC)", "name", "version", "digest", "result", "app", "conversation", "request"), rows)


@command.command(epilog="Example: keepwarm tools log refund --limit 20")
@click.argument("name", required=False)
@click.option("--conversation", metavar="ID", help="Only the changes made in this conversation.")
@_limit
@_on_the_store
def log(database: Database, app: str, name: str | None, conversation: str | None, limit: int) -> _Output:
    """Show who changed what, when and why."""
    if name is not None:
        versions.known_versions(database, name, app)
    found = versions.history(database, name, conversation=conversation, app=app, limit=limit)
    rows = [(_when(e.at), e.name, e.version, e.change, e.outcome, e.by, e.app, e.conversation, e.reason) for e in found]
    return found, _table(
        ("time (UTC)", "name", "version", "change", "outcome", "by", "app", "conversation", "why"), rows
    )


@command.command(epilog="Example: keepwarm tools diff refund 1 2")
@click.argument("name")
@click.argument("old", type=_number, required=False)
@click.argument("new", type=_number, required=False)
@_on_the_store
def diff(database: Database, app: str, name: str, old: int | None, new: int | None) -> _Output:
    """Compare two versions. NEW defaults to the held or newest one, and OLD to the one that it replaced."""
    known = versions.known_versions(database, name, app)
    waiting = [each for each in known if each.status == "held"]
    after = versions.find(database, name, new, app) if new else (waiting or known)[-1]
    before = versions.find(database, name, old, app) if old else compared_with(database, after, app)
    lines, writes = whole_change(database, before, after), versions.starts_to_write(database, after.digest)
    return {"old": before, "new": after, "starts_to_write": writes, "diff": "\n".join(lines)}, lines


def _decision(verb: Verb, help: str) -> None:
    @command.command(verb, help=help, epilog=f"Example: keepwarm tools {verb} refund 2")
    @click.argument("name")
    @click.argument("version", type=_number, required=False)
    @click.option("--reason", default="", help="Why, for the log.")
    @_on_the_store
    def run(database: Database, app: str, name: str, version: int | None, reason: str) -> _Output:
        decided, outcome, warning = decide(database, verb, name, version, by=_operator(), reason=reason, app=app)
        if not warning:
            return decided, [outcome]
        return msgspec.structs.asdict(decided) | {"warning": warning}, [outcome, f"Warning: {warning}"]


_decision("approve", "Release a held version, or bring back one that was rejected or rolled back.")
_decision("reject", "Refuse a version, everywhere or in one --app; by default the one that is held.")
_decision("rollback", "Go back to VERSION, or by one, and withdraw the versions that replaced it.")


def _operator() -> str:
    try:
        return f"operator:{getpass.getuser()}"
    except (KeyError, OSError):  # a container's user may have no name
        return "operator"


def _when(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S")


def _table(header: tuple[str, ...], rows: list[Any]) -> list[str]:
    """A row to a line and nothing cut short, so that names can be copied and searched for."""
    if not rows:
        return ["Nothing to show."]
    cells = [[printable(str(cell or "-")) for cell in row] for row in [header, *rows]]
    widths = [min(64, max(map(len, column))) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
