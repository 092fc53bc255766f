"""The path of a request, shared by the gateway and the middleware: read, find the parent, govern, reconcile, record.

Nothing here touches the network. The caller sends what an Exchange gives it, and shows it what comes back.
"""

from keepwarm.pipeline.call import Call, Refusal, endpoint_of
from keepwarm.pipeline.exchange import Exchange
from keepwarm.pipeline.pipeline import Pipeline

__all__ = ["Call", "Exchange", "Pipeline", "Refusal", "endpoint_of"]
