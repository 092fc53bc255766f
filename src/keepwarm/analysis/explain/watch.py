"""What the pytest fixtures check."""

from collections.abc import Collection

from keepwarm.analysis.explain.logs import Logged
from keepwarm.analysis.explain.misses import CAUSES, FIXES
from keepwarm.analysis.explain.traffic import Traffic
from keepwarm.api.codec import encode
from keepwarm.emulator import Emulator
from keepwarm.engine import endpoint_of
from keepwarm.errors import KeepwarmError
from keepwarm.settings import Settings
from keepwarm.text import printable


def prefix_moves(emulator: Emulator, allowed: Collection[str] = ()) -> list[str]:
    """Lines that describe each change. A change counts even where a test's prompt is too short to be cached."""
    for cause in set(allowed) - set(CAUSES):
        raise KeepwarmError(f"keepwarm_allow does not know {cause!r}. The causes are: {', '.join(CAUSES)}")
    log = [
        Logged(entry.raw, entry.headers, None, entry.status, encode(entry.reply), model=to[1], source="conversation")
        for entry in emulator.requests
        if entry.reply and (to := endpoint_of(entry.method, entry.path.partition("?")[0])) and to[0] == "messages"
    ]
    traffic = Traffic(Settings(platform=emulator.platform))
    traffic.explain([log])
    lines = []
    for conversation in traffic.conversations:
        for index, step in enumerate(conversation.steps):
            for cause, change in [(c, change) for change in step.changes for c in CAUSES if c == change.kind]:
                if cause not in allowed:
                    detail, *diff = map(printable, change.detail.split("\n"))
                    lines.append(f"{cause} at request {index} of {conversation.id}: {detail}")
                    lines += [f"    {line}" for line in (*diff, f"Fix: {FIXES[cause]}")]
    return lines
