"""The findings, for a person or a program."""

from typing import Any

from rich.console import Console

from keepwarm.analysis.doctor.findings import TrialResult
from keepwarm.analysis.terminal import grid, numbers
from keepwarm.api.profiles import Profile
from keepwarm.api.usage import total_usd

_MEANINGS = {
    "missed": "missed: the cache was lost. keepwarm sends the placeholder, so misses without one change no setting.",
    "ignored": "ignored: the upstream answered 200, but the change did not reach the model, or was never cleared.",
    "uncached": "uncached: even an unchanged prompt was not read from the cache, so the change could not be judged.",
}


def as_data(findings: list[TrialResult], profile: Profile, upstream: str, overrides: str) -> dict[str, Any]:
    trials = [
        {
            "form": finding.trial.form,
            "placeholder": finding.trial.placeholder,
            "step": finding.trial.step,
            "result": finding.verdict,
            "input_tokens": finding.answer.usage.input,
            "cache_read_tokens": finding.answer.usage.read,
            "cache_write_tokens": finding.answer.usage.written,
            "output_tokens": finding.answer.usage.output,
            "error": finding.answer.refusal,
        }
        for finding in findings
    ]
    return {
        "upstream": upstream,
        "platform": profile.platform_name,
        "model": profile.model_id,
        "trials": trials,
        "cost_usd": total_usd([finding.answer.cost_usd for finding in findings]),
        "overrides": overrides,
    }


def show(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    table = grid("form", "placeholder", "request", *numbers("uncached", "read", "written"), "result")
    for trial in report["trials"]:
        counts = (f"{trial[key]:,}" for key in ("input_tokens", "cache_read_tokens", "cache_write_tokens"))
        style = None if trial["result"] in ("written", "kept") else "yellow"
        placeholder = "with" if trial["placeholder"] else "without"
        table.add_row(trial["form"], placeholder, trial["step"], *counts, trial["result"], style=style)
    console.print(table, "")
    results = {trial["result"] for trial in report["trials"]}
    lines = [meaning for result, meaning in _MEANINGS.items() if result in results]
    lines += dict.fromkeys(f"refused ({t['form']}, {t['step']}): {t['error']}" for t in report["trials"] if t["error"])
    cost = report["cost_usd"]
    lines.append("The model has no prices in the profiles." if cost is None else f"This cost ${cost:.4f}.")
    overrides = report["overrides"]
    lines.append(f"Merge this into keepwarm.toml:\n\n{overrides}" if overrides else "No change of settings follows.")
    console.print("\n".join(lines), soft_wrap=True)
