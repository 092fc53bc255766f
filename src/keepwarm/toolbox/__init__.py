"""Tools for people who write their own agent loop: functions and MCP servers, loaded on demand, under a policy."""

from keepwarm.toolbox.box import Toolbox
from keepwarm.toolbox.conversation import Conversation, current_conversation
from keepwarm.toolbox.errors import ToolboxError

__all__ = ["Conversation", "Toolbox", "ToolboxError", "current_conversation"]
