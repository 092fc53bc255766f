"""From the paths that a user names to one report."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from keepwarm.analysis.explain.files import Format, find_files, format_of, records
from keepwarm.analysis.explain.pauses import price_pauses
from keepwarm.analysis.explain.report import Damage, ExplainedConversation, Report, Saving
from keepwarm.analysis.explain.sessions import explain_transcripts
from keepwarm.errors import KeepwarmError
from keepwarm.settings import Settings
from keepwarm.text import printable

_KNOWN = (
    "keepwarm reads Claude Code transcripts, JSON Lines of requests, HAR files, VCR cassettes, "
    "Bedrock invocation logs, request bodies and its own store"
)
Progress = Callable[[int, int], None]  # bytes done, of how many


def explain_paths(paths: Sequence[str | Path], settings: Settings, progress: Progress | None = None) -> Report:
    """Raises KeepwarmError for a missing path, for a named file of no known format, and if nothing can be read."""
    try:
        with TemporaryDirectory(prefix="keepwarm-") as folder:
            return _explain([_rereadable(Path(path), Path(folder)) for path in paths], settings, progress)
    except OSError as error:
        raise KeepwarmError(printable(f"Cannot read {error.filename or 'the input'}: {error.strerror}.")) from error


def _rereadable(path: Path, folder: Path) -> Path:
    """A pipe can be read only once."""
    if not path.is_fifo():
        return path
    with path.open("rb") as pipe, (folder / path.name).open("wb") as copy:
        shutil.copyfileobj(pipe, copy)
    return folder / path.name


def _explain(paths: list[Path], settings: Settings, progress: Progress | None) -> Report:
    named = find_files(paths)
    files: defaultdict[Format, list[Path]] = defaultdict(list)
    for path in named:
        files[format_of(path)].append(path)
    for path in filter(named.get, files["unknown"]):
        raise KeepwarmError(printable(f"{path} is of no known format, or is cut off. {_KNOWN}."))
    total, done = sum(path.stat().st_size for path in files["transcript"] + files["requests"]), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    conversations, damaged = explain_transcripts(files["transcript"], settings.profiles, advance)
    skipped, saving = files["unknown"] + files["empty"], None
    if files["requests"]:
        logged, damage, saving = _explain_logs(files["requests"], settings, advance)
        read = {conversation.source for conversation in logged}
        for path in files["requests"]:
            name, found_nothing = printable(str(path)), not (logged or conversations)
            if found_nothing and named[path]:
                why = f" {_first_fault(damage[name])}" if name in damage else ""
                raise KeepwarmError(f"{name} holds no request to the Messages API.{why} {_KNOWN}.")
            skipped += [path] * (name not in read and name not in damage)
        conversations += logged
        damaged += damage.values()
    for path in files["ledger"]:
        conversations += _explain_store(path, settings)
    if not (conversations or files["ledger"]):
        where = ", ".join(map(str, paths[:3])) + ", ..." * (len(paths) > 3)
        why = f" In {damaged[0].path}: {_first_fault(damaged[0])}" if damaged else ""
        raise KeepwarmError(printable(f"There are no API calls in {where}.{why} {_KNOWN}."))
    report = Report.of(conversations, saving)
    report.pauses = price_pauses(conversations, settings.profiles)
    report.damaged, report.skipped_files = damaged, [printable(str(path)) for path in skipped]
    return report


def _first_fault(damage: Damage) -> str:
    fault = f"cannot be explained: {damage.reason}" if damage.reason else "is damaged, or is no such request"
    return f"Line {damage.first_line} {fault}."


# The engine and the store are slow to import, and transcripts need neither.
def _explain_logs(
    paths: list[Path], settings: Settings, advance: Callable[[int], None]
) -> tuple[list[ExplainedConversation], dict[str, Damage], Saving | None]:
    from keepwarm.analysis.explain.logs import read_log
    from keepwarm.analysis.explain.traffic import Traffic

    traffic = Traffic(settings, advance)
    traffic.damage = {name: Damage(name) for name in (printable(str(path)) for path in paths)}
    traffic.explain(read_log(records(path), traffic.damage[printable(str(path))]) for path in paths)
    return traffic.conversations, {name: d for name, d in traffic.damage.items() if d.count}, traffic.saving


def _explain_store(path: Path, settings: Settings) -> list[ExplainedConversation]:
    from keepwarm.analysis.explain.ledger import explain_ledger
    from keepwarm.store.queries import existing_ledger

    with existing_ledger(str(path)) as ledger:
        return explain_ledger(ledger, settings.profiles).conversations
