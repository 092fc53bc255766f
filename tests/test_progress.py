from keepwarm.cli import progress
from tests.gateway.support import until


def test_quick_work_is_silent_and_slow_work_says_what_it_is_doing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 60)
    with progress.progress("Reading"):
        pass
    assert capsys.readouterr() == ("", "")

    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOG_LINES", 0.001)
    with progress.progress("Reading") as say:
        say("Summing")
        until(lambda: "Summing (" in capsys.readouterr().err)
    assert capsys.readouterr().out == ""
