"""Find tools in a catalogue by keywords and, optionally, by meaning."""

from keepwarm.search.errors import SearchError
from keepwarm.search.index import ToolIndex

__all__ = ["SearchError", "ToolIndex"]
