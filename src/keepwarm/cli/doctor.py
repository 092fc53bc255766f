from pathlib import Path
from typing import TYPE_CHECKING

import click

from keepwarm.cli import options
from keepwarm.cli.progress import progress

if TYPE_CHECKING:
    from keepwarm.analysis.doctor.trials import Subject, Trial
    from keepwarm.settings import Settings

_FILE = click.Path(dir_okay=False, path_type=Path)


@click.command()
@options.upstream
@options.platform
@options.sign
@click.option("--model", default="claude-opus-5-6", show_default=True, help="The model that your agent uses.")
@options.config
@click.option("--wait", is_flag=True, help="Take six minutes more, to see a one-hour entry outlast a shorter one.")
@click.option("--record", type=_FILE, help="Write the exchanges to this file, with no credential or account id.")
@click.option("--replay", type=_FILE, help="Spend nothing: list where the emulator differs from this recording.")
@click.option("--yes", "-y", is_flag=True, help="Spend the money without asking.")
@options.as_json
def command(
    upstream: str | None,
    platform: str | None,
    sign: str | None,
    model: str,
    config: str | None,
    wait: bool,
    record: Path | None,
    replay: Path | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Test what keepwarm assumes about the API on your own account, and print the settings that make it safe there.

    It says what the short requests may cost, and sends none until you agree. The key comes from ANTHROPIC_API_KEY or
    ANTHROPIC_AUTH_TOKEN; on AWS, without one, it signs with your IAM credentials. Unless you set an upstream,
    ANTHROPIC_BASE_URL names it.

    \b
    Example:
      keepwarm doctor --model claude-sonnet-5-6 --record doctor.jsonl
      keepwarm doctor --replay doctor.jsonl
    """
    import os
    import secrets

    from keepwarm.analysis.doctor.trials import Subject
    from keepwarm.settings import load_settings

    if replay:
        if record or upstream or platform or sign or wait:
            raise click.UsageError(
                "--replay needs only the recording, and sends nothing. Give it no option but --json."
            )
        _replay(replay, as_json=as_json)
        return
    keys_home = os.environ.get("ANTHROPIC_BASE_URL")
    settings = load_settings(
        config, {"upstream": keys_home} if keys_home else {}, upstream=upstream, platform=platform, sign=sign
    )
    subject = Subject(model, settings.profiles.get(model, settings.platform_name), secrets.token_hex(4), wait)
    _examine(subject, settings, record, yes=yes, as_json=as_json)


def _examine(subject: "Subject", settings: "Settings", record: Path | None, *, yes: bool, as_json: bool) -> None:
    from urllib.parse import urlsplit

    from keepwarm.analysis.doctor import report
    from keepwarm.analysis.doctor.examination import examine, plan_trials
    from keepwarm.analysis.doctor.findings import find
    from keepwarm.analysis.doctor.overrides import overrides_for
    from keepwarm.analysis.doctor.recording import recorded
    from keepwarm.analysis.doctor.upstream import TrialSender

    api, trials = TrialSender(settings, subject.model), plan_trials(subject)
    _state_the_price(trials, subject, settings)
    if not yes:
        click.confirm("Send them?", abort=True, err=True)
    arriving = examine(trials, api)
    if record:
        arriving = recorded(arriving, record, settings, subject.model, api.without_secrets)
    with progress(f"Sending {len(trials)} requests"):
        results = [*arriving]
    findings = find(results, subject.profile)
    overrides = overrides_for(findings.wanted, subject.profile, urlsplit(settings.upstream).hostname or "")
    data = report.as_data(results, findings, overrides, subject.profile, settings.upstream)
    (options.print_json if as_json else report.show)(data)


def _state_the_price(trials: "list[Trial]", subject: "Subject", settings: "Settings") -> None:
    from keepwarm.analysis.doctor.examination import most_tokens, most_usd

    dollars = most_usd(trials, subject.profile, settings.upstream)
    tokens = sum(most_tokens(trial).prompt for trial in trials)
    price = f"{tokens:,} input tokens, at a price that keepwarm does not know" if dollars is None else f"${dollars:.2f}"
    click.echo(
        f"This sends {len(trials)} requests for {subject.model} to {settings.upstream} "
        f"(platform: {subject.profile.platform_name}).\n"
        f"If none reads the cache and every reply is as long as allowed, they cost about {price}.",
        err=True,
    )


def _replay(path: Path, *, as_json: bool) -> None:
    from keepwarm.analysis.doctor import report
    from keepwarm.analysis.doctor.recording import read_recording
    from keepwarm.analysis.doctor.replaying import differences
    from keepwarm.emulator import Emulator

    recording = read_recording(path)
    data = report.replay_as_data(recording, differences(recording, Emulator(recording.heading.platform)))
    (options.print_json if as_json else report.show_replay)(data)
