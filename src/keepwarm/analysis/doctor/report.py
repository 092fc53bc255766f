"""The findings of a run, or the differences of a replay, for a person or a program."""

import textwrap
from typing import Any

from rich.console import Console

from keepwarm.analysis.doctor.findings import ASSUMPTIONS, Findings
from keepwarm.analysis.doctor.overrides import Override, as_toml
from keepwarm.analysis.doctor.recording import Recording
from keepwarm.analysis.doctor.replaying import Difference
from keepwarm.analysis.doctor.trials import Trial, TrialResult
from keepwarm.analysis.terminal import grid, numbers
from keepwarm.api.profiles import Profile
from keepwarm.api.usage import total_usd
from keepwarm.text import printable, shorten

_RESULTS = {True: "holds", False: "fails", None: "unclear"}
_STYLES = {"fails": "yellow", "unclear": "dim"}
_UNCLEAR = (
    "Where the result is unclear, the control did not come out as it must, so the trials prove nothing and change no "
    "setting. That is usual for thinking on a model that does not check it."
)


def as_data(
    results: list[TrialResult], findings: Findings, overrides: list[Override], profile: Profile, upstream: str
) -> dict[str, Any]:
    assumptions = []
    for code, holds in findings.holds.items():
        words, keys = ASSUMPTIONS[code]
        remedy = [each for each in overrides if each.key in keys and holds is False and not each.turns_on]
        assumptions.append({"code": code, "assumption": words, "result": _RESULTS[holds], "setting": as_toml(remedy)})
    return {
        "upstream": upstream,
        "platform": profile.platform_name,
        "model": profile.model_id,
        "trials": [_named(result.trial) | _outcome(result) for result in results],
        "assumptions": assumptions,
        "cost_usd": total_usd([result.answer.cost_usd for result in results]),
        "overrides": as_toml(overrides),
    }


def replay_as_data(recording: Recording, differences: list[Difference]) -> dict[str, Any]:
    listed = [
        _named(recorded.trial)
        | {"kind": kind, "recorded": _outcome(recorded), "emulated": _outcome(emulated) if emulated else None}
        for kind, recorded, emulated in differences
    ]
    heading = recording.heading
    return {
        "platform": heading.platform,
        "model": heading.model,
        "exchanges": len(recording.results),
        "differences": listed,
    }


def _named(trial: Trial) -> dict[str, Any]:
    return {"form": trial.form, "placeholder": trial.placeholder, "step": trial.step, "control": trial.is_control}


def _outcome(result: TrialResult) -> dict[str, Any]:
    usage, refusal = result.answer.usage, result.answer.refusal
    return {
        "result": result.verdict,
        "input_tokens": usage.input,
        "cache_read_tokens": usage.read,
        "cache_write_tokens": usage.written,
        "output_tokens": usage.output,
        "error": refusal and shorten(printable(refusal), 300),
    }


def show(report: dict[str, Any]) -> None:
    console = _console()
    _show_trials(console, report["trials"])
    for each in report["assumptions"]:
        console.print(f"{each['result']:8} {each['assumption']}", style=_STYLES.get(each["result"]))
        if each["result"] == "fails":
            remedy = (
                f"To be safe here, set:\n{each['setting']}" if each["setting"] else "keepwarm does not rely on it here."
            )
            console.print(textwrap.indent(remedy.rstrip(), " " * 11))
    lines = [""]
    if any(each["result"] == "unclear" for each in report["assumptions"]):
        lines.append(_UNCLEAR)
    if not any(trial["step"] == "one hour, later" for trial in report["trials"]):
        lines.append(
            "The one-hour entry was judged by its bill alone. With --wait, the doctor also sees that it lasts."
        )
    cost, overrides = report["cost_usd"], report["overrides"]
    lines.append("The model has no prices in the profiles." if cost is None else f"This cost ${cost:.4f}.")
    lines.append(f"Merge this into keepwarm.toml:\n\n{overrides}" if overrides else "No change of settings follows.")
    console.print("\n".join(lines))


def _show_trials(console: Console, trials: list[dict[str, Any]]) -> None:
    table = grid("trial", *numbers("uncached", "read", "written"), "result", tight=True)
    for trial in trials:
        counts = (f"{trial[key]:,}" for key in ("input_tokens", "cache_read_tokens", "cache_write_tokens"))
        table.add_row(_title(trial), *counts, trial["result"], style="dim" if trial["control"] else None)
    console.print(table, soft_wrap=False)
    console.print("A * marks a control, and a + a conversation that began with the placeholder tool.\n")
    refusals = [f"{_title(t)} was refused: {t['error']}" for t in trials if t["error"] and not t["control"]]
    if refusals:
        console.print("\n".join(dict.fromkeys(refusals)) + "\n")


def show_replay(report: dict[str, Any]) -> None:
    console = _console()
    for difference in report["differences"]:
        console.print(_title(difference))
        for side in ("recorded", "emulated"):
            console.print(f"  {side}: {_described(difference[side])}")
    count, subject = len(report["differences"]), printable(f"{report['model']} on {report['platform']}")
    console.print(f"The emulator differs in {count or 'none'} of the {report['exchanges']} exchanges with {subject}.")


def _described(outcome: dict[str, Any] | None) -> str:
    if outcome is None:
        return "not sent, since an earlier request was refused"
    if outcome["error"]:
        return f"refused: {outcome['error']}"
    counts = "{input_tokens:,} tokens uncached, {cache_read_tokens:,} read and {cache_write_tokens:,} written"
    return f"{outcome['result']}, with {counts.format_map(outcome)}"


def _title(trial: dict[str, Any]) -> str:
    placeholder, control = "+" if trial["placeholder"] else "", " *" if trial["control"] else ""
    return printable(f"{trial['form']}{placeholder}: {trial['step']}{control}")


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
