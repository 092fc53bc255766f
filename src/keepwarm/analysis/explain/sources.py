"""From the paths that a user names to one report."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import structs

from keepwarm.analysis.explain.files import Format, find_files, format_of, records
from keepwarm.analysis.explain.pauses import price_pauses
from keepwarm.analysis.explain.report import Damage, Report
from keepwarm.analysis.explain.sessions import Session, explain_transcripts
from keepwarm.errors import KeepwarmError
from keepwarm.settings import Settings
from keepwarm.text import printable

if TYPE_CHECKING:
    from keepwarm.analysis.explain.traffic import Traffic
    from keepwarm.analysis.rehearsal import Past
    from keepwarm.store.ledger import Ledger

_KNOWN = (
    "keepwarm reads the sessions of Claude Code, pi and opencode; requests to Claude in JSON Lines, HAR files, "
    "VCR cassettes and the logs of LiteLLM and Bedrock; and its own store"
)
_UNREADABLE: dict[Format, str] = {
    "unknown": "is of no known format, or is cut off",
    "Gemini CLI": "is a Gemini CLI session, which has no calls to Claude",
    "Codex": "is a Codex session, which has no calls to Claude",
    "opencode run": "is the output of `opencode run`, which names no model. Use that of `opencode export`",
}
Progress = Callable[[int, int], None]  # bytes done, of how many


class Source(NamedTuple):
    """Traffic of one kind, explained, with what it takes to rehearse it."""

    kind: Literal["transcripts", "requests", "ledger"]
    report: Report
    ledger: "Ledger | None" = None
    past: Sequence["Past"] = ()  # of a request log


def explain_paths(paths: Sequence[str | Path], settings: Settings, progress: Progress | None = None) -> Report:
    with opened(paths, settings, {}, progress) as (report, _):
        return report


@contextmanager
def opened(
    paths: Sequence[str | Path], settings: Settings, labels: Mapping[str, str], progress: Progress | None = None
) -> Iterator[tuple[Report, list[Source]]]:
    """One report on the requests that have these labels, and its parts. With no path, that of keepwarm's own store.

    Raises KeepwarmError for a missing path, for a named file of no known format, and if nothing can be read.
    """
    with ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(TemporaryDirectory(prefix="keepwarm-")))
            sources, damaged, skipped = _explain(
                [_rereadable(Path(p), folder) for p in paths], settings, stack, progress
            )
        except OSError as error:
            raise KeepwarmError(printable(f"Cannot read {error.filename or 'the input'}: {error.strerror}.")) from error
        sources = [source._replace(report=_with_pauses(source.report.only(labels), settings)) for source in sources]
        report = _with_pauses(_joined(sources), settings)
        yield structs.replace(report, damaged=damaged, skipped_files=skipped), sources


def _with_pauses(report: Report, settings: Settings) -> Report:
    return structs.replace(report, pauses=report.pauses or price_pauses(report.conversations, settings.profiles))


def _joined(sources: list[Source]) -> Report:
    if len(sources) == 1:
        return sources[0].report
    return Report.of([conversation for source in sources for conversation in source.report.conversations])


def _rereadable(path: Path, folder: Path) -> Path:
    """A pipe can be read only once."""
    if not path.is_fifo():
        return path
    with path.open("rb") as pipe, (folder / path.name).open("wb") as copy:
        shutil.copyfileobj(pipe, copy)
    return folder / path.name


def _explain(
    paths: list[Path], settings: Settings, stack: ExitStack, progress: Progress | None
) -> tuple[list[Source], list[Damage], list[str]]:
    """Also gives the lines and the files that could not be read."""
    if not paths:
        return [_explain_store(settings.state, settings, stack, progress)], [], []
    named = find_files(paths)
    files: defaultdict[Format, list[Path]] = defaultdict(list)
    for path in named:
        files[format_of(path)].append(path)
    unreadable = {path: why for kind, why in _UNREADABLE.items() for path in files[kind]}
    for path in filter(named.get, unreadable):
        raise KeepwarmError(printable(f"{path} {unreadable[path]}. {_KNOWN}."))
    sessions = _sessions(files)
    to_read = [*(path for session in sessions for path in session.paths), *files["requests"]]
    total, done = sum(path.stat().st_size for path in to_read), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    conversations, damaged = explain_transcripts(sessions, settings.profiles, advance)
    sources = [Source("transcripts", Report.of(conversations))] if conversations else []
    skipped = [*unreadable, *files["empty"]]
    if files["requests"]:
        traffic = _explain_logs(files["requests"], settings, advance)
        logged, damage = traffic.conversations, {name: each for name, each in traffic.damage.items() if each.count}
        for path in files["requests"]:
            name, found_nothing = printable(str(path)), not (logged or conversations)
            if found_nothing and named[path]:
                why = f" {_first_fault(damage[name])}" if name in damage else ""
                raise KeepwarmError(f"{name} holds no request to the Messages API.{why} {_KNOWN}.")
            skipped += [path] * (name not in traffic.files_with_requests and name not in damage)
        sources += [Source("requests", Report.of(logged), past=traffic.past)] if logged else []
        damaged += damage.values()
    sources += [_explain_store(str(path), settings, stack, None) for path in files["ledger"]]
    if not sources:
        where = ", ".join(map(str, paths[:3])) + ", ..." * (len(paths) > 3)
        faults = [f" In {each.path}: {_first_fault(each)}" for each in damaged]
        faults += [f" {path} {why}." for path, why in reversed(unreadable.items())]
        raise KeepwarmError(printable(f"There are no API calls to Claude in {where}.{''.join(faults[:1])} {_KNOWN}."))
    return sources, damaged, [printable(str(path)) for path in skipped]


def _sessions(files: Mapping[Format, list[Path]]) -> list[Session]:
    sessions = [Session(kind, [path]) for kind in ("Claude Code", "pi") for path in files[kind]]
    opencode: defaultdict[Path, list[Path]] = defaultdict(list)
    for path in files["opencode"]:
        is_one_message = path.name.startswith("msg_")
        opencode[path.parent if is_one_message else path].append(path)
    return sessions + [Session("opencode", sorted(paths)) for paths in opencode.values()]


def _first_fault(damage: Damage) -> str:
    fault = f"cannot be explained: {damage.reason}" if damage.reason else "is damaged, or is no such request"
    return f"Line {damage.first_line} {fault}."


# The engine and the store are slow to import, and transcripts need neither.
def _explain_logs(paths: list[Path], settings: Settings, advance: Callable[[int], None]) -> "Traffic":
    from keepwarm.analysis.explain.logs import read_log
    from keepwarm.analysis.explain.traffic import Traffic

    traffic = Traffic(settings, advance)
    traffic.damage = {name: Damage(name) for name in (printable(str(path)) for path in paths)}
    traffic.explain(read_log(records(path), traffic.damage[printable(str(path))], settings.profiles) for path in paths)
    return traffic


def _explain_store(location: str, settings: Settings, stack: ExitStack, progress: Progress | None) -> Source:
    from keepwarm.analysis.explain.ledger import explain_ledger
    from keepwarm.store.queries import existing_ledger

    ledger = stack.enter_context(existing_ledger(location))
    return Source("ledger", explain_ledger(ledger, settings.profiles, progress), ledger)
