import click

from keepwarm.cli import options
from keepwarm.cli.progress import progress


@click.command()
@options.upstream
@options.platform
@options.sign
@click.option("--model", default="claude-opus-5-6", show_default=True, help="The model that your agent uses.")
@options.config
@click.option("--yes", "-y", is_flag=True, help="Spend the money without asking.")
@options.as_json
def command(
    upstream: str | None,
    platform: str | None,
    sign: str | None,
    model: str,
    config: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Try each way of carrying a change on your own account, and offer the settings that follow.

    It says what the short requests may cost, and sends none until you agree. The key comes from ANTHROPIC_API_KEY or
    ANTHROPIC_AUTH_TOKEN; on AWS, without one, it signs with your IAM credentials. Unless you set an upstream,
    ANTHROPIC_BASE_URL names it.

    \b
    Example:
      keepwarm doctor --model claude-sonnet-5-6
    """
    import os
    import secrets
    from urllib.parse import urlsplit

    from keepwarm.analysis.doctor import report
    from keepwarm.analysis.doctor.findings import examine, overrides
    from keepwarm.analysis.doctor.trials import most_tokens, most_usd, plan_trials
    from keepwarm.analysis.doctor.upstream import TrialSender
    from keepwarm.settings import load_settings

    keys_home = os.environ.get("ANTHROPIC_BASE_URL")
    settings = load_settings(
        config, {"upstream": keys_home} if keys_home else {}, upstream=upstream, platform=platform, sign=sign
    )
    api, profile = TrialSender(settings), settings.profiles.get(model, settings.platform_name)
    trials = plan_trials(model, profile, secrets.token_hex(4))
    dollars = most_usd(trials, profile, settings.upstream)
    tokens = sum(most_tokens(trial).prompt for trial in trials)
    price = f"{tokens:,} input tokens, at a price that keepwarm does not know" if dollars is None else f"${dollars:.2f}"
    click.echo(
        f"This sends {len(trials)} requests for {model} to {settings.upstream} (platform: {profile.platform_name}).\n"
        f"If none reads the cache, they cost about {price}.",
        err=True,
    )
    if not yes:
        click.confirm("Send them?", abort=True, err=True)
    with progress(f"Sending {len(trials)} requests"):
        findings = [*examine(trials, api.send)]
    offered = overrides(findings, profile, urlsplit(settings.upstream).hostname or "")
    data = report.as_data(findings, profile, settings.upstream, offered)
    if as_json:
        options.print_json(data)
    else:
        report.show(data)
