import sys

import pytest

from keepwarm.cli import progress
from tests.gateway.support import until


@pytest.fixture
def at_once(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOG_LINES", 0.001)


def test_quick_work_is_silent(capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 60)
    with progress.progress("Reading"):
        pass
    assert capsys.readouterr() == ("", "")


def stderr_of_slow_work(capsys):
    written = []
    with progress.progress("Reading") as say:
        say("Summing")
        until(lambda: written.append(capsys.readouterr()) or "Summing (" in written[-1].err)
    written.append(capsys.readouterr())
    assert not any(each.out for each in written)
    return "".join(each.err for each in written)


def test_a_log_gets_whole_lines(capsys, at_once):
    written = stderr_of_slow_work(capsys)
    assert written.endswith(" s)\n") and "\r" not in written


def test_a_terminal_gets_one_line_that_is_erased(capsys, at_once, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    *_, last, erased, rest = (written := stderr_of_slow_work(capsys)).split("\r")
    assert "\n" not in written and (erased, rest) == (" " * len(last), "")
