"""Change a Claude agent's tools and context mid-conversation, and keep the prompt cache."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from keepwarm.errors import KeepwarmError
    from keepwarm.middleware import Middleware
    from keepwarm.middleware.boto import attach
    from keepwarm.search import ToolIndex
    from keepwarm.toolbox import Toolbox

__all__ = ["KeepwarmError", "Middleware", "ToolIndex", "Toolbox", "attach"]

_HOMES = {
    "KeepwarmError": "errors",
    "attach": "middleware.boto",
    "Middleware": "middleware",
    "ToolIndex": "search",
    "Toolbox": "toolbox",
}


def __getattr__(name: str) -> Any:
    # Each public name brings heavy imports, so it loads on first use.
    if name not in _HOMES:
        raise AttributeError(f"module 'keepwarm' has no attribute {name!r}")
    return getattr(import_module(f"keepwarm.{_HOMES[name]}"), name)
