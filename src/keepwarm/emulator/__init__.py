"""An offline Messages API that enforces the API's rules and bills the prompt cache."""

from keepwarm.emulator.api import Emulator
from keepwarm.emulator.call import Exchange
from keepwarm.emulator.replies import Reply
from keepwarm.emulator.rules import Rules
from keepwarm.emulator.transcript import Passage
from keepwarm.emulator.wire import Response

__all__ = ["Emulator", "Exchange", "Passage", "Reply", "Response", "Rules"]
