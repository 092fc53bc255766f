"""The path of a request. Each stage takes a frozen value and returns one, so a feature is a module and a line here.

    read -> BEFORE_SENDING -> commit -> the driver sends, and retries from `plan` -> AFTER_THE_REPLY

`read` turns a Call into an Intent, and `commit` stores an Intent and turns it into an Exchange. A stage may run twice
for one request, if the store was busy the first time. To change the reply, it adds to the Intent's `rewriters`.
"""

from collections.abc import Callable

from keepwarm.engine.account import account, save
from keepwarm.engine.apply_policy import apply_policy
from keepwarm.engine.estimate import estimate
from keepwarm.engine.foresee import foresee
from keepwarm.engine.identify import identify
from keepwarm.engine.judge_routes import judge_routes
from keepwarm.engine.label import label
from keepwarm.engine.log import log_exchange
from keepwarm.engine.plan import plan
from keepwarm.engine.respell import keep_first_spelling
from keepwarm.engine.result_order import keep_first_order
from keepwarm.engine.telemetry import report_span
from keepwarm.features.defer.stage import defer
from keepwarm.features.patient.stages import hold_back_trims, keep_history, prolong_history
from keepwarm.features.workarounds.stage import announce
from keepwarm.stage.services import Services
from keepwarm.stage.values import Exchange, Intent

Before = Callable[[Services, Intent], Intent]
After = Callable[[Services, Exchange], Exchange]

BEFORE_SENDING: tuple[Before, ...] = (
    identify,  # Whose conversation is it, and which request does it continue?
    label,  # Whose traffic is it?
    apply_policy,  # Which of its tools are allowed?
    keep_first_order,  # Did parallel tool results come back in another order?
    hold_back_trims,  # Under patient history, which of the client's trims can wait?
    keep_first_spelling,  # Did a message come back with its keys in another order?
    foresee,  # Does this application send its thinking back?
    announce,  # Under `workarounds`, may system text come in a tag?
    defer,  # Which of its tools wait until the model looks for them? No later stage may rewrite the request.
    plan,  # What is the cheapest request that means the same?
    keep_history,
)

AFTER_THE_REPLY: tuple[After, ...] = (
    account,  # What did it cost?
    estimate,  # What would it have cost without keepwarm?
    save,
    prolong_history,
    judge_routes,  # Does the upstream take what keepwarm adds?
    log_exchange,
    report_span,
)
