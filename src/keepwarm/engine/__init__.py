"""The path of a request, shared by the gateway and the middleware: read, find the parent, govern, reconcile, record.

Nothing here touches the network. The caller sends what an Exchange gives it, and shows it what comes back.
"""

from keepwarm.engine.call import Call, Refusal, endpoint_of
from keepwarm.engine.engine import Engine
from keepwarm.engine.exchange import Exchange

__all__ = ["Call", "Engine", "Exchange", "Refusal", "endpoint_of"]
