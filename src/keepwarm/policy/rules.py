"""Which tool changes pass, wait for an operator, or are refused.

Removals have no rule: narrowing what is callable always passes.
"""

from fnmatch import fnmatchcase
from typing import Literal, NamedTuple, get_args

from msgspec import Struct

from keepwarm.api.tool_edits import changed_fields
from keepwarm.api.tools import Tool
from keepwarm.store.versions.terms import KINDS, Action, Decision, Kind

Actor = Literal["code", "client", "mcp"]
_STRICTNESS = get_args(Action).index


class ProposedChange(NamedTuple):
    name: str
    kinds: frozenset[Kind]
    by: Actor
    server: str = ""


class Ruling(NamedTuple):
    action: Action
    reason: str = ""


ALLOWED = Ruling("allow")


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    action: Action
    name: str | tuple[str, ...] = "*"
    change: Kind | tuple[Kind, ...] = ()
    by: Actor | tuple[Actor, ...] = ()
    reason: str = ""

    def matches(self, change: ProposedChange, kind: Kind) -> bool:
        return (
            (not self.change or kind in _each(self.change))
            and (not self.by or change.by in _each(self.by))
            and any(fnmatchcase(change.name, pattern) for pattern in _each(self.name))
        )


class Policy(Struct, frozen=True, forbid_unknown_fields=True):
    trust: str | tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()

    @property
    def enforcing(self) -> bool:
        return any(rule.action != "allow" for rule in self.rules)

    def judge(self, change: ProposedChange, decision: Decision | None = None) -> Ruling:
        """The strictest ruling over the change's kinds. An approval releases a hold, never a denial."""
        if decision and decision.withdraws:
            return Ruling("deny", f"this version was {decision.verdict}, and only an approval brings it back")
        if not change.kinds:
            return Ruling("deny", "the policy denies it") if self.bans(change.name, change.by) else ALLOWED
        rulings = [self._ruling(change, kind) for kind in KINDS if kind in change.kinds]
        if change.by == "client" and change.kinds & {"description", "schema"}:
            rulings.append(self._ruling_on_a_possible_write(change))
        ruling = max(rulings, key=lambda each: _STRICTNESS(each.action))
        # The read-only hint is no part of a definition, so an earlier approval of the text says nothing about it.
        approved = decision and decision.verdict == "approved" and (decision.may_write or "write" not in change.kinds)
        return ALLOWED if approved and ruling.action == "hold" else ruling

    def bans(self, name: str, by: Actor) -> bool:
        """Whether there is no way in for this name, so that even a conversation that has the tool must lose it."""
        change = ProposedChange(name, frozenset(), by)
        return all(self._ruling(change, kind).action == "deny" for kind in ("declare", "add"))

    def _ruling_on_a_possible_write(self, change: ProposedChange) -> Ruling:
        """A request does not say what its tools do, so a rule that names `write` applies to every redefinition."""
        rule = next((rule for rule in self.rules if rule.matches(change, "write")), None)
        if rule is None or not rule.change or rule.action == "allow":
            return ALLOWED
        return Ruling(rule.action, rule.reason or f"the policy says {rule.action}, and a redefined tool may write")

    def _ruling(self, change: ProposedChange, kind: Kind) -> Ruling:
        rule = next((rule for rule in self.rules if rule.matches(change, kind)), None)
        if rule and rule.action != "allow":
            return Ruling(rule.action, rule.reason or f"the policy says {rule.action}")
        # Listing a name as allowed is not trusting its server to rewrite it.
        if change.by != "mcp" or kind == "declare" or (rule and (rule.by or rule.change)):
            return ALLOWED
        if any(fnmatchcase(change.server, pattern) for pattern in _each(self.trust)):
            return ALLOWED
        return Ruling("hold", "an MCP server made this change by itself")


def differences(old: Tool, new: Tool) -> frozenset[Kind]:
    """Every field but the description shapes the call, and counts as schema."""
    if old.digest == new.digest:
        return frozenset()
    found: set[Kind] = {"description" if key == "description" else "schema" for key in changed_fields(old, new)}
    # Python holds 1 and True equal; JSON does not. So a difference that is not found is taken for one of schema.
    return frozenset(found or {"schema"})


def _each(value: str | tuple[str, ...]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else value
