"""What past requests would cost under other settings: the real engine sends them, and the cache model bills them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from keepwarm.analysis.explain.ledger import explain_ledger
from keepwarm.analysis.explain.report import Cause
from keepwarm.analysis.rehearsal import BilledRehearsal, Past, changed, temporary_store
from keepwarm.settings import Settings
from keepwarm.stage.call import USER_HEADER


class Result(NamedTuple):
    input_usd: float
    lost_usd: dict[Cause, float]


def rehearse(past: Sequence[Past], settings: Settings, changes: Mapping[str, Any], *, named: bool = False) -> Result:
    """With `named`, each conversation is sent as if it named its user."""
    followers = {each.parent: each for each in reversed(past)}
    users: dict[Past | None, str] = {}
    with temporary_store() as store:
        rehearsal = BilledRehearsal(changed(settings, observe=False, **changes), store)
        for each in past:
            user = users[each] = users.get(each.parent) or f"user {len(users)}"
            naming = {USER_HEADER: user} if named and not names_its_user(each) else {}
            call = replace(each.call, headers={**each.call.headers, **naming})
            rehearsal.send_again(replace(each, call=call), follower=followers.get(each))
        report = explain_ledger(rehearsal.engine.ledger, settings.profiles)
    return Result(report.cost_usd or 0, {total.cause: total.cost_usd or 0 for total in report.causes})


def names_its_user(past: Past) -> bool:
    return bool(past.call.user or past.request.user)
