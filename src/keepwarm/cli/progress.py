"""The line that tells a person that a slow command is still at work."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

QUIET_SECONDS = 1.0
_SECONDS_BETWEEN_UPDATES = 0.2
_SECONDS_BETWEEN_LOG_LINES = 10
_writing = threading.Lock()
if sys.platform != "win32":
    # A worker that was forked in the middle of a write would find stderr locked for good.
    os.register_at_fork(before=_writing.acquire, after_in_parent=_writing.release, after_in_child=_writing.release)


@contextmanager
def progress(doing: str) -> Iterator[Callable[[str], None]]:
    """Says on stderr what is being done, unless that ends quickly. Gives a function that changes the words.

    A thread writes the line, so it also shows during one long statement or request. In a terminal it is updated in
    place and then erased. Print nothing else meanwhile.
    """
    is_terminal, began, finished = sys.stderr.isatty(), time.monotonic(), threading.Event()

    def say(words: str) -> None:
        nonlocal doing
        doing = words

    def write_until_finished() -> None:
        pause, width = QUIET_SECONDS, 0
        while not finished.wait(pause):
            line = f"{doing} ({time.monotonic() - began:.0f} s)"
            width = max(width, len(line))
            with _writing:
                click.echo(f"{line:{width}}\r" if is_terminal else f"{line}\n", err=True, nl=False)
            pause = _SECONDS_BETWEEN_UPDATES if is_terminal else _SECONDS_BETWEEN_LOG_LINES
        if is_terminal and width:
            click.echo(" " * width + "\r", err=True, nl=False)

    writer = threading.Thread(target=write_until_finished, name="keepwarm-progress", daemon=True)
    writer.start()
    try:
        yield say
    finally:
        finished.set()
        writer.join()
