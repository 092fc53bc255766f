"""Which assumptions hold, and which values of the settings follow from that."""

from typing import NamedTuple

from keepwarm.analysis.doctor.experiments.changes import WITH_THE_PLACEHOLDER
from keepwarm.analysis.doctor.trials import FIRST, UNCHANGED, Form, TrialResult, Verdict
from keepwarm.api.profiles import Profile

Holds = bool | None  # None if the trials could not tell
Value = bool | int | str
_FAILURES = {"refused", "ignored", "missed", "differs", "unthinking"}
_TOOL_CHANGES = ("tool_changes_by_reference", "inline_tool_definitions", "system_messages")
_TEXT = ("instructions", "system_messages")


class Assumption(NamedTuple):
    words: str
    keys: tuple[str, ...]  # of the settings that can stop keepwarm from relying on it


ASSUMPTIONS = {
    "markers": Assumption("A marked prompt is cached, and read back.", ("markers",)),
    "inline_tools": Assumption("A tool change that holds the definition keeps the cache.", _TOOL_CHANGES),
    "tools_by_reference": Assumption("A tool change that names a declared tool keeps the cache.", _TOOL_CHANGES),
    "deferred_tools": Assumption("A tool result can load a deferred tool.", ("tool_search",)),
    "system_text": Assumption("Later system text reaches the model and keeps the cache.", _TEXT),
    "turn_scoped_text": Assumption("Text for one turn keeps the cache, and then goes.", ("turn_scoped_system",)),
    "effort": Assumption("A change of effort in a message keeps the cache.", ("per_message_effort",)),
    "tool_runs": Assumption("A marker finds an entry across many parallel tool calls.", ("collapses_tool_runs",)),
    "invented_results": Assumption("An invented tool result adds a tool.", ("invented_tool_results",)),
    "tagged_text": Assumption("Tagged text in the user's turn is obeyed.", ("tagged_system_text",)),
    "thinking_check": Assumption("If the model checks thinking, its profile says so.", ("prefix_check",)),
    "thinking_and_placeholder": Assumption("Thinking stays valid across the placeholder tool.", _TOOL_CHANGES),
    "thinking_and_tool_order": Assumption("Thinking stays valid across reordered tools.", ("signs_tool_order",)),
    "thinking_and_tool_changes": Assumption("Thinking stays valid across a carried tool change.", _TOOL_CHANGES),
    "thinking_and_text": Assumption("Thinking stays valid across carried system text.", _TEXT),
    "thinking_and_effort": Assumption("Thinking stays valid across a carried effort.", ("per_message_effort",)),
    "thinking_after_text": Assumption(
        "The model still thinks when system text follows the question.", ("text_after_a_question_stops_thinking",)
    ),
    "later_text_overrides": Assumption("Later system text overrides earlier text.", ("later_system_overrides",)),
    "text_after_results": Assumption(
        "System text after tool results is obeyed as well.", ("heeds_text_after_tool_results",)
    ),
    "split_text": Assumption("A text in several blocks reads the same as in one.", ("joins_text_blocks",)),
    "fan_out": Assumption("An entry can be read once its writer's response has begun.", ("fan_out_wait_seconds",)),
    "one_hour": Assumption("A one-hour marker writes a one-hour entry.", ("ttl",)),
}
# What to set when one of these fails. The others bear on each other, and `_routes` weighs them together.
_REMEDIES: dict[str, tuple[str, Value]] = {
    "markers": ("markers", "off"),
    "deferred_tools": ("tool_search", False),
    "effort": ("per_message_effort", False),
    "tool_runs": ("collapses_tool_runs", False),
    "thinking_check": ("prefix_check", "enforced"),
    "thinking_and_tool_order": ("signs_tool_order", True),
    "thinking_and_effort": ("per_message_effort", False),
    "thinking_after_text": ("text_after_a_question_stops_thinking", True),
    "later_text_overrides": ("later_system_overrides", False),
    "text_after_results": ("heeds_text_after_tool_results", False),
    "split_text": ("joins_text_blocks", False),
    "fan_out": ("fan_out_wait_seconds", 0),
    "one_hour": ("ttl", "5m"),
}


class Findings(NamedTuple):
    holds: dict[str, Holds]  # by the codes of ASSUMPTIONS, for those that were tried
    wanted: dict[str, Value]  # the values that the settings should have, whether or not they have them already


class _Evidence:
    def __init__(self, results: list[TrialResult]) -> None:
        self._results = results

    def verdicts(self, form: Form, *steps: str) -> set[Verdict]:
        """Of the trials that were sent as keepwarm would send them, which for a tool change is with the placeholder."""
        return {
            result.verdict
            for result in self._results
            if result.trial.form == form and result.trial.step in steps
            if result.trial.placeholder or form not in WITH_THE_PLACEHOLDER
        }

    def has(self, form: Form) -> bool:
        return any(result.trial.form == form for result in self._results)

    def works(self, form: Form, *steps: str) -> Holds:
        verdicts = self.verdicts(form, *steps)
        if verdicts & _FAILURES:
            return False
        return True if verdicts - {"unclear", "uncached"} and "uncached" not in verdicts else None

    def keeps_the_cache(self, form: Form, *steps: str) -> Holds:
        return self.works(form, FIRST, *steps)

    def keeps_thinking(self, *steps: str) -> Holds:
        """An acceptance proves something only where an edited prompt is refused."""
        if self.verdicts("thinking", UNCHANGED) != {"accepted"}:
            return None
        works = self.works("thinking", *steps)
        return works if works is False or self.checks_thinking else None

    @property
    def checks_thinking(self) -> bool:
        takes_it_unchanged = self.verdicts("thinking", UNCHANGED) == {"accepted"}
        return takes_it_unchanged and self.verdicts("thinking", "edited prompt") == {"refused"}

    def is_obeyed(self, form: Form, *steps: str) -> Holds:
        return self.works(form, *steps) if self.verdicts(form, UNCHANGED) == {"heeded"} else None


def find(results: list[TrialResult], profile: Profile) -> Findings:
    evidence = _Evidence(results)
    holds = _of_the_cache(evidence)
    # A route that does not work at all would fail the other trials too, which then show nothing of their own.
    tool_routes = {
        route: evidence.keeps_thinking(route) if holds[code] is not False else None
        for route, code in (("inline", "inline_tools"), ("by reference", "tools_by_reference"))
    }
    holds |= _of_thinking(evidence, holds, profile)
    holds["thinking_and_tool_changes"] = _all_that_are_known(*tool_routes.values())
    holds |= _of_later_text(evidence) if holds["system_text"] is not False else {}
    remedies = dict(remedy for code, remedy in _REMEDIES.items() if holds.get(code) is False)
    in_order = {code: holds[code] for code in ASSUMPTIONS if code in holds}
    return Findings(in_order, _routes(holds, tool_routes["inline"], tool_routes["by reference"]) | remedies)


def _of_the_cache(evidence: _Evidence) -> dict[str, Holds]:
    text = evidence.keeps_the_cache("plain", "system text")
    reads_back = evidence.verdicts("fan-out", "after the reply") == {"kept"}
    holds = {
        "markers": _caches(evidence),
        "inline_tools": evidence.keeps_the_cache("inline", "add", "redefine", "remove"),
        "tools_by_reference": evidence.keeps_the_cache("by reference", "add", "remove"),
        # Without the placeholder the first deferred tool is expected to miss.
        "deferred_tools": evidence.verdicts("plain", "deferred load") != {"refused"},
        "system_text": _unless_ruled_out(text, evidence.is_obeyed("after a question", "added")),
        "turn_scoped_text": evidence.keeps_the_cache("turn-scoped", "system text", "cleared"),
        "tool_runs": evidence.keeps_the_cache("plain", "many tool calls"),
        "split_text": evidence.works("split text", "after line breaks", "between words"),
        "fan_out": evidence.works("fan-out", "at the headers") if reads_back else None,
        "one_hour": _lasts_an_hour(evidence) if reads_back else None,
    }
    optional: dict[str, tuple[Form, str]] = {
        "effort": ("effort", "effort"),
        "invented_results": ("invented result", "add"),
        "tagged_text": ("tagged text", "system text"),
    }
    return holds | {
        code: evidence.keeps_the_cache(*tried) for code, tried in optional.items() if evidence.has(tried[0])
    }


def _caches(evidence: _Evidence) -> Holds:
    if evidence.verdicts("markers", "a marker") == {"refused"}:
        return False
    reads = evidence.verdicts("plain", UNCHANGED) | evidence.verdicts("fan-out", "after the reply")
    if "kept" in reads:
        return True
    # An upstream that bills writes and never reads them makes every marker a loss.
    return False if evidence.verdicts("plain", FIRST) == {"written"} and "missed" in reads else None


def _lasts_an_hour(evidence: _Evidence) -> Holds:
    if evidence.verdicts("one hour", "five minutes") != {"written"}:
        return None
    works = evidence.works("one hour", FIRST, "one hour, later")
    short_entry_lasted_too = evidence.verdicts("one hour", "five minutes, later") == {"unclear"}
    return None if works and short_entry_lasted_too else works


def _of_thinking(evidence: _Evidence, cache: dict[str, Holds], profile: Profile) -> dict[str, Holds]:
    has_thought = evidence.verdicts("thinking", UNCHANGED) == {"accepted"}
    holds = {
        "thinking_check": (profile.model.binds_thinking or not evidence.checks_thinking) if has_thought else None,
        "thinking_and_tool_order": evidence.keeps_thinking("reordered tools"),
    }
    if cache["deferred_tools"]:
        holds["thinking_and_placeholder"] = evidence.keeps_thinking("placeholder added", "placeholder removed")
    if cache["system_text"] is not False:
        holds["thinking_and_text"] = evidence.keeps_thinking("system text")
        holds["thinking_after_text"] = evidence.works("thinking", "text after the question")
    if cache.get("effort", False) is not False:
        holds["thinking_and_effort"] = evidence.keeps_thinking("effort")
    return holds


def _of_later_text(evidence: _Evidence) -> dict[str, Holds]:
    overrides = evidence.is_obeyed("after a question", "replaced")
    # A model that never lets later text override can still take an addition after tool results.
    steps = ("added",) if overrides is False else ("added", "replaced")
    return {"later_text_overrides": overrides, "text_after_results": evidence.is_obeyed("after tool results", *steps)}


def _routes(holds: dict[str, Holds], inline_thinking: Holds, by_reference_thinking: Holds) -> dict[str, Value]:
    """The ways of carrying a change, each of which may be turned on as well as off."""
    placeholder = holds.get("thinking_and_placeholder")
    text = _unless_ruled_out(holds["system_text"], holds.get("thinking_and_text"))
    inline = _unless_ruled_out(holds["inline_tools"], inline_thinking, placeholder)
    by_reference = _unless_ruled_out(holds["tools_by_reference"], by_reference_thinking, placeholder)
    tools = None if inline is None and not by_reference else inline or by_reference
    found: dict[str, Value | None] = {
        "system_messages": tools or text,
        "tool_changes_by_reference": tools,
        "inline_tool_definitions": inline,
    }
    if text:  # Without system text there is none for one turn either.
        found["turn_scoped_system"] = holds["turn_scoped_text"]
    if tools and text is False:
        found["instructions"] = "off"
    # A workaround is turned on only where the real thing fails.
    invented, tagged = holds.get("invented_results"), holds.get("tagged_text")
    found["invented_tool_results"] = None if invented and tools is not False else invented
    found["tagged_system_text"] = None if tagged and text is not False else tagged
    return {key: value for key, value in found.items() if value is not None}


def _unless_ruled_out(holds: Holds, *conditions: Holds) -> Holds:
    return False if False in conditions else holds


def _all_that_are_known(*each: Holds) -> Holds:
    known = [holds for holds in each if holds is not None]
    return all(known) if known else None
