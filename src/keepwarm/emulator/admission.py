"""From a well-formed request to either a refusal or the prompt that the model would see."""

from collections.abc import Mapping

from msgspec import Struct, structs

from keepwarm.api.context_edits import apply_edits
from keepwarm.api.prompt import TOOL_CHANGE_KINDS, Json, Prompt, Reading, lay_out
from keepwarm.emulator.call import ApiError, Submission
from keepwarm.emulator.offer import OfferedTools
from keepwarm.emulator.parameters import check_markers, check_parameters
from keepwarm.emulator.signatures import Binding
from keepwarm.emulator.transcript import with_separators
from keepwarm.emulator.turns import check_turns, governing_effort


class Admitted(Struct):
    call: Submission
    offer: OfferedTools
    effort: str | None
    reading: Reading
    binding: Binding
    applied_edits: list[Json]
    prompt: Prompt


def admit(call: Submission, listings: Mapping[str, list[Json]]) -> Admitted:
    """Changes no state, so a refused request leaves no trace."""
    rules = call.rules
    if rules.ignores_system_messages:
        messages = [message for message in call.request["messages"] if message["role"] != "system"]
        call = structs.replace(call, request={**call.request, "messages": messages})
    if not rules.collapses_tool_runs:
        platform = structs.replace(call.profile.platform, collapses_tool_runs=False)
        call = structs.replace(call, profile=structs.replace(call.profile, platform=platform))
    check_parameters(call)
    check_turns(call)
    effort = governing_effort(call)
    offer = OfferedTools(call, listings)
    reading = Reading(with_separators(call.request, rules.text_block_separator), call.profile, offer.listings)
    check_markers(call, reading)
    binding = Binding(call, reading, offer.listings)
    applied_edits = apply_edits(reading)
    prompt = prompt_of(call, reading)
    window = max(call.profile.model.context_window, 1_000_000 if call.has_beta("context-1m") else 0)
    if prompt.tokens > window and not call.counts:
        raise ApiError(f"prompt is too long: {prompt.tokens} tokens > {window} maximum")
    return Admitted(call, offer, effort, reading, binding, applied_edits, prompt)


def prompt_of(call: Submission, reading: Reading) -> Prompt:
    rules = call.rules
    changes_need_preamble = reading.has_tool_changes and rules.tool_change_preamble
    preamble = rules.deferred_preamble and (reading.has_deferred or changes_need_preamble)
    # Where a system message does not keep the cache, it acts as if it were moved to the front.
    hoisted = [
        block.digest
        for block in reading.blocks
        if block.role == "system"
        and not (rules.tool_changes_keep_cache if block.kind in TOOL_CHANGE_KINDS else rules.system_messages_keep_cache)
    ]
    prompt = lay_out(reading, call.betas, preamble=preamble, salt=b"".join(hoisted))
    return prompt if rules.honours_1h else for_five_minutes(prompt)


def for_five_minutes(prompt: Prompt) -> Prompt:
    shortened = [structs.replace(position, ttl=position.ttl and "5m") for position in prompt.positions]
    return structs.replace(prompt, positions=shortened)
