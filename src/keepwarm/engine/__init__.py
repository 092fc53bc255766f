"""The path of a request, with no network in it. `stages.py` lists the steps, and `driver.py` owns their order."""

from keepwarm.engine.driver import Driver, run_blocking
from keepwarm.engine.engine import Engine
from keepwarm.stage.call import Call, Refusal, endpoint_of
from keepwarm.stage.transport import Transport, Whole
from keepwarm.stage.values import Exchange, Intent, Wire

__all__ = [
    "Call",
    "Driver",
    "Engine",
    "Exchange",
    "Intent",
    "Refusal",
    "Transport",
    "Whole",
    "Wire",
    "endpoint_of",
    "run_blocking",
]
