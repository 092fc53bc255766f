import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import click

from keepwarm.cli import options
from keepwarm.cli.progress import progress

if TYPE_CHECKING:
    from keepwarm.analysis.advise import Advice
    from keepwarm.analysis.advise.sample import Budget
    from keepwarm.analysis.explain.report import Report
    from keepwarm.analysis.explain.sources import Source
    from keepwarm.settings import Settings

_DEFAULT_TOOL_TOKENS = 15_000


@click.command("explain")
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@options.state
@options.config
@options.platform
@options.instructions
@options.label
@options.as_json
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a self-contained page.")
@click.option("--top", type=click.IntRange(0), default=10, show_default=True, help="How many misses to describe.")
@click.option("--fail-on-miss", is_flag=True, help="Exit with status 1 if there is a miss.")
@click.option("--what-if", is_flag=True, help="Price ordinary events instead. Needs --model and --tokens.")
@click.option("--model", help="For --what-if.")
@click.option("--tokens", type=click.IntRange(1, 10**9), help="For --what-if: the size of the context.")
@click.option("--tool-tokens", type=click.IntRange(0), help="For --what-if: how much of it is tools. [default: 15000]")
@click.option(
    "--ttl",
    "--lifetime",
    type=click.Choice(["5m", "1h"]),
    help="For --what-if, and for keepwarm's own markers. [default: 5m]",
)
def command(
    paths: tuple[str, ...],
    only: tuple[str, ...],
    as_json: bool,
    html: Path | None,
    top: int,
    fail_on_miss: bool,
    what_if: bool,
    model: str | None,
    tokens: int | None,
    tool_tokens: int | None,
    **flags: str | None,
) -> None:
    """Explain every cache miss, in dollars.

    A PATH is a session of Claude Code, pi or opencode, a log of requests (also LiteLLM's or Bedrock's), a HAR file,
    a VCR cassette, a request body, or a folder of these. With none, keepwarm's ledger is read.

    \b
    Examples:
      keepwarm explain ~/.claude/projects
      keepwarm explain before.json after.json
      keepwarm explain --what-if --model claude-opus-5-5 --tokens 200000
    """
    from keepwarm.settings import load_settings

    settings = load_settings(flags.pop("config"), None, **flags)
    if what_if:
        asks_for_report = paths or html or fail_on_miss
        if asks_for_report or not (model and tokens):
            raise click.UsageError("--what-if needs --model and --tokens, and takes no PATH, --html or --fail-on-miss.")
        _what_if(settings, model, tokens, tool_tokens, as_json)
    elif model or tokens or tool_tokens is not None:
        raise click.UsageError("--model, --tokens and --tool-tokens go with --what-if.")
    elif paths and flags["state"]:
        raise click.UsageError("Give either PATH or --state. A SQLite store can also be named as a PATH.")
    elif _explain(settings, paths, options.wanted_labels(only), as_json, html, top) and fail_on_miss:
        sys.exit(1)


@contextmanager
def explained(
    paths: tuple[str, ...], settings: "Settings", labels: dict[str, str]
) -> Iterator[tuple["Report", list["Source"]]]:
    """The report on these paths, or on the ledger if there are none, and its parts. Their stores stay open."""
    from keepwarm.analysis.explain.sources import opened

    with ExitStack() as stack:
        with progress("Reading") as show:

            def advance(done: int, total: int) -> None:
                show(f"Reading: {min(1, done / max(1, total)):.0%}")

            result = stack.enter_context(opened(paths, settings, labels, advance))
        yield result


def advised(report: "Report", sources: list["Source"], settings: "Settings", budget: "Budget") -> "Advice":
    from keepwarm.analysis.advise import advise

    rehearsed = count(1)
    with progress("Looking for advice") as show:
        return advise(sources, report, settings, budget, lambda: show(f"Trying changes: {next(rehearsed):,} requests"))


def _explain(
    settings: "Settings", paths: tuple[str, ...], labels: dict[str, str], as_json: bool, html: Path | None, top: int
) -> int:
    """Returns the number of misses."""
    from keepwarm.analysis.advise import QUICK

    with explained(paths, settings, labels) as (report, sources):
        advice = advised(report, sources, settings, QUICK)
        if html:
            from keepwarm.web.report_file import write_page

            with progress("Writing the page"):
                write_page(report, html, ledger=None if paths else sources[0].ledger)
            click.echo(f"Wrote {html}", err=True)
    if as_json:
        options.print_json({"first_advice": advice.first, "two_markers_usd": advice.two_markers_usd} | report.to_json())
    else:
        from keepwarm.analysis.explain.terminal import print_report

        print_report(report, top, advice.first.headline if advice.first else "", advice.two_markers_note)
    return len(report.misses)


def _what_if(settings: "Settings", model: str, tokens: int, tool_tokens: int | None, as_json: bool) -> None:
    from keepwarm.analysis.explain.terminal import print_what_if
    from keepwarm.analysis.explain.what_if import what_if

    tool_tokens = min(_DEFAULT_TOOL_TOKENS, tokens // 2) if tool_tokens is None else tool_tokens
    (options.print_json if as_json else print_what_if)(what_if(settings, model, tokens, tool_tokens))
