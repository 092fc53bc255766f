"""The edges of a policy's rules, with no store or request in the way."""

from keepwarm.policy.rules import Policy, ProposedChange, Rule
from keepwarm.store.versions.terms import Decision


def action(policy, *kinds, by="client", decision=None):
    return policy.judge(ProposedChange("refund", frozenset(kinds), by), decision).action


def test_a_rule_for_one_actor_leaves_the_others_alone():
    policy = Policy(rules=(Rule("deny", by="client"),))
    assert action(policy, "add", by="client") == "deny"
    assert action(policy, "add", by="code") == "allow"


def test_denying_late_additions_does_not_take_a_tool_from_those_who_began_with_it():
    policy = Policy(rules=(Rule("deny", change="add"),))
    assert (action(policy, "add"), action(policy, "declare"), action(policy)) == ("deny", "allow", "allow")
    assert action(Policy(rules=(Rule("deny", change=("add", "declare")),))) == "deny"


def test_approving_a_definition_does_not_approve_that_it_starts_to_write():
    policy = Policy(rules=(Rule("hold"),))
    assert action(policy, "description", decision=Decision("approved")) == "allow"
    assert action(policy, "write", decision=Decision("approved")) == "hold"
    assert action(policy, "write", decision=Decision("approved", may_write=True)) == "allow"
