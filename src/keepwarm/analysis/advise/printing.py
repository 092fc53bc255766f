"""Advice for a terminal, and as a keepwarm.toml."""

import textwrap
from typing import Any

import tomlkit
from rich.console import Console
from rich.text import Text

from keepwarm.analysis.advise.items import Advice, Item
from keepwarm.analysis.explain.terminal import diff_lines, plain
from keepwarm.analysis.figures import dollars
from keepwarm.text import counted, printable

_INDENT = "   "


def print_advice(advice: Advice) -> None:
    console = Console(highlight=False, soft_wrap=True)
    width = max(20, console.width - len(_INDENT))
    console.print(plain(f"{counted(advice.requests, 'request')} cost {dollars(advice.cost_usd)}.", "bold"), end="\n\n")
    for number, item in enumerate(advice.advice, 1):
        console.print(plain(f"{number}. {item.title}", "bold"))
        effect_style = "yellow" if item.changes_what_the_model_sees else ""
        lines = [
            *map(plain, textwrap.wrap(f"{_saving(item, advice)} {item.detail}", width)),
            *diff_lines(item.diff),
            *(plain(line, effect_style) for line in textwrap.wrap(_effect(item), width)),
            *(Text(line, "cyan") for line in toml_lines(item.settings)),
        ]
        for line in lines:
            console.print(Text(_INDENT) + line)
        console.print()
    if not advice.advice:
        console.print(advice.why_none)
    elif advice.settings:
        console.print(f"Together the settings would have saved about {dollars(advice.saves_usd)}. --toml prints them.")
    if advice.two_markers_note:
        console.print(advice.two_markers_note)
    if advice.rehearsed_requests:
        console.print(f"Changes were tried on {advice.rehearsed_requests:,} of the requests, with an emulated cache.")


def as_toml(advice: Advice, existing: str, platform: str | None = None) -> str:
    """The `existing` keepwarm.toml, with the advice at its top. Changes in the application are comments."""
    kept, top = tomlkit.parse(existing), tomlkit.document()
    settings = advice.settings
    notes = [f"keepwarm advise: these settings would have saved about {dollars(advice.saves_usd)}."]
    _comment(top, notes if advice.advice else [advice.why_none])
    for item in advice.advice:
        top.add(tomlkit.nl())
        place = "In the application: " * (item.kind == "application")
        _comment(top, [place + item.title, f"{_saving(item, advice)} {_effect(item)}"])
        if item.kind == "application":
            _comment(top, toml_lines(item.settings))
        for name in item.settings if item.kind == "setting" else ():
            kept.pop(name, None)
            if name not in top:
                top.add(name, _as_toml(settings[name]))
    if platform:  # The advice holds only for the platform that the command was told of.
        kept.pop("platform", None)
        top.add(tomlkit.nl()).add("platform", tomlkit.item(platform))
    rest = kept.as_string().strip()
    return top.as_string() + (f"\n{rest}\n" if rest else "")


def toml_lines(settings: dict[str, Any]) -> list[str]:
    return [f"{name} = {_as_toml(value).as_string()}" for name, value in settings.items()]


def _comment(document: tomlkit.TOMLDocument, paragraphs: list[str]) -> None:
    for paragraph in paragraphs:
        for line in textwrap.wrap(printable(paragraph), 110):
            document.add(tomlkit.comment(line))


def _as_toml(value: Any) -> tomlkit.items.Item:
    """A pattern reads best in single quotes, where a backslash is itself."""
    if not isinstance(value, tuple):
        return tomlkit.item(value)  # type: ignore[no-any-return]
    array = tomlkit.array()
    array.extend(tomlkit.string(text, literal=text.isprintable() and "'" not in text) for text in value)
    return array


def _saving(item: Item, advice: Advice) -> str:
    if not (item.saves_usd and advice.cost_usd):
        return "No saving is counted for it."
    if item.saves_usd < 0:
        return f"By itself it would have cost about {dollars(-item.saves_usd)} more, but the other advice needs it."
    share = f"{item.saves_usd / advice.cost_usd:.0%} of the bill"
    return f"It would have saved about {dollars(item.saves_usd)}, or {share}{item.caveat}."


def _effect(item: Item) -> str:
    verb = "changes" if item.changes_what_the_model_sees else "does not change"
    return f"It {verb} what the model sees. {item.catch}".strip()
