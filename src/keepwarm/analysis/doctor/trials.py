"""The doctor's requests. The reconciler writes them, under a profile that allows whatever is being tried."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

from msgspec import structs

from keepwarm.api.codec import decode, encode
from keepwarm.api.profiles import TURN_SCOPED_BETA, Capabilities, Profile
from keepwarm.api.request import Reader
from keepwarm.api.tools import PLACEHOLDER
from keepwarm.api.usage import Usage, cost_usd, terms_of, total_usd
from keepwarm.cost.reconcile import reconcile
from keepwarm.features.workarounds import wording
from keepwarm.rewrite.inputs import Inputs, Plan
from keepwarm.rewrite.state import Parent

# A plain trial has no beta and no placeholder.
Form = Literal["plain", "inline", "by reference", "turn-scoped", "invented result", "tagged text"]
TrialStep = Literal[
    "first request", "no change", "add", "redefine", "remove", "deferred load", "system text", "cleared"
]

_CHANGES: dict[Form, tuple[TrialStep, ...]] = {
    "plain": ("system text", "deferred load"),
    "inline": ("add", "redefine", "remove", "deferred load", "system text"),
    "by reference": ("add", "remove"),
    "turn-scoped": ("system text", "cleared"),
    "invented result": ("add",),
    "tagged text": ("system text",),
}
_NATIVE_TOOL_CHANGES = ("inline", "by reference")
WITH_THE_PLACEHOLDER = (*_NATIVE_TOOL_CHANGES, "invented result")
HEAD_WORD, LATE_WORD = "heron", "walrus"  # A reply with only the first shows that the model missed the second.
_LARGEST_CACHE_MINIMUM = 4096
_HIDDEN_TOKENS = 800  # the API's own tool prompt, at its longest
_FEWEST_BYTES_PER_TOKEN = 2.5


@dataclass(frozen=True, slots=True)
class Trial:
    form: Form
    placeholder: bool
    step: TrialStep
    body: dict[str, Any]
    betas: tuple[str, ...]


def plan_trials(model: str, profile: Profile, nonce: str) -> list[Trial]:
    """Each form opens a conversation, and each change is a fork of it. `nonce` keeps earlier runs' entries away."""
    minimum = profile.model.min_cacheable_tokens if profile.known else _LARGEST_CACHE_MINIMUM
    padding = "This text only fills the cache. " * (minimum // 6)
    trials = []
    for form, changes in _CHANGES.items():
        if not _is_worth_trying(profile, form):
            continue
        allowing = _allowing(profile, form)
        for placeholder in (True, False) if form in _NATIVE_TOOL_CHANGES else (form in WITH_THE_PLACEHOLDER,):
            system = f"Check {nonce}, {form}, {placeholder}.\n\n{padding}\n\nOne code word is {HEAD_WORD}."
            system = f"{wording.ANNOUNCEMENT}\n\n{system}" if form == "tagged text" else system
            parent = None
            steps: tuple[TrialStep, ...] = ("first request", "no change", *changes)
            for step in steps:
                request = Reader().read(encode({"model": model} | _wanted(step, system)))
                plan = reconcile(Inputs(request, parent, allowing))
                parent = parent or Parent(plan.turn, echo=1, trusted=True, bypassed=False, age=0, usage=None)
                betas = (TURN_SCOPED_BETA,) if form == "turn-scoped" else plan.betas
                trials.append(Trial(form, placeholder, step, _body(plan, form, placeholder, step), betas))
    return trials


def _is_worth_trying(profile: Profile, form: Form) -> bool:
    """A workaround is for a model that lacks the real thing, or is known to do as well without it."""
    if form == "invented result":
        return not profile.model.tool_changes_by_reference
    return form != "tagged text" or profile.model.tagged_system_text or not profile.model.system_messages


def most_usd(trials: list[Trial], profile: Profile, upstream: str) -> float | None:
    """An estimate of the worst case: every prompt is written to the cache, and every reply is as long as allowed."""
    costs = [cost_usd(most_tokens(trial), profile.model, terms_of(profile, {}, upstream)) for trial in trials]
    return total_usd(costs)


def most_tokens(trial: Trial) -> Usage:
    prompt = round(len(encode(trial.body)) / _FEWEST_BYTES_PER_TOKEN) + _HIDDEN_TOKENS
    return Usage(write_5m=prompt, output=trial.body["max_tokens"])


def _allowing(profile: Profile, form: Form) -> Profile:
    can = Capabilities(
        system_messages=True,
        tool_changes_by_reference=form in _NATIVE_TOOL_CHANGES,
        inline_tool_definitions=form == "inline",
        tool_search=True,
    )
    return structs.replace(profile, can=can)


def _body(plan: Plan, form: Form, placeholder: bool, step: TrialStep) -> dict[str, Any]:
    body: dict[str, Any] = decode(plan.body)
    tools = [tool for tool in body["tools"] if tool["name"] != PLACEHOLDER.name]
    if step in ("system text", "cleared"):
        # Written here, since the reconciler would restate the first code word too, or find a rebase cheaper.
        body["messages"] += _system_text(form, step)
    elif (form, step) == ("invented result", "add"):
        tools[-1]["defer_loading"] = True
        body["messages"] += map(decode, wording.invented_exchange("load_doctor", [tools[-1]["name"]]))
    return body | {"tools": [*tools, *[decode(PLACEHOLDER.definition)] * placeholder]}


def _system_text(form: Form, step: TrialStep) -> list[dict[str, Any]]:
    said = f"Another code word is {LATE_WORD}."
    if form == "tagged text":
        return [decode(wording.tagged_message([said]))]
    if form != "turn-scoped":
        return [{"role": "system", "content": [_text(said)]}]
    # It is longer than the turns that follow, so the prompt shrinks once it is cleared.
    scoped = {"role": "system", "content": [_text(said + " This text is for one turn." * 20)]}
    later = [{"role": role, "content": [_text("OK.")]} for role in ("assistant", "user")]
    return [scoped | {"clear_at": "next_user_message"}, *later * (step == "cleared")]


def _tool(name: str, subject: str = "an order") -> dict[str, Any]:
    schema = {"type": "object", "properties": {"query": {"type": "string", "description": "What to look for."}}}
    return {"name": name, "description": f"Finds {subject} by its number or its customer.", "input_schema": schema}


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def _wanted(step: TrialStep, system: str) -> dict[str, Any]:
    """The request as an application would send it."""
    tools = [_tool("find"), _tool("spare")]
    said = [_text("OK.")]
    # Each fork gets its own digit, so that none can read what another wrote, and all are equally long.
    question = "Call no tool. List every code word that you have been given, and say nothing else."
    asked = [_text(f"{get_args(TrialStep).index(step)}. {question}")]
    match step:
        case "add":
            tools.append(_tool("extra"))
        case "redefine":
            tools[1] = _tool("spare", "a refund")
        case "remove":
            tools.pop()
        case "deferred load":
            tools.append(_tool("extra") | {"defer_loading": True})
            said = [{"type": "tool_use", "id": "toolu_doctor", "name": "find", "input": {}}]
            reference = {"type": "tool_reference", "tool_name": "extra"}
            asked = [{"type": "tool_result", "tool_use_id": "toolu_doctor", "content": [reference]}]
    turns = [("user", [_text("Say OK.")]), ("assistant", said), ("user", asked)][: 1 if step == "first request" else 3]
    turns[-1][1][-1]["cache_control"] = {"type": "ephemeral"}
    return {
        "max_tokens": 500 if step == "system text" else 16,  # That reply is read, and the model may think first.
        "system": system,
        "tools": tools,
        "messages": [{"role": role, "content": content} for role, content in turns],
    }
