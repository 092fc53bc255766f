"""What each model and platform can do and what it costs. The facts themselves are in profiles.toml."""

import re
from collections.abc import Iterable
from fnmatch import fnmatch
from functools import lru_cache
from typing import Literal

from msgspec import Struct, structs

INLINE_TOOLS_BETA = "inline-tools-2026-09-15"
TOOL_CHANGES_BETA = "mid-conversation-tool-changes-2026-07-01"
EFFORT_BETA = "mid-conversation-output-config-2026-07-01"
MCP_LISTING_BETA = "mcp-client-2026-09-15"

UNKNOWN_PLATFORM = "unknown"

# Clouds wrap the model id: us.anthropic.ID-v1:0 on Bedrock, ID@DATE on Vertex.
_CLOUD_WRAPPING = re.compile(r"^(?:.*[./])?anthropic[./]|-v\d+(?::\d+)?$|\[1m\]$")


class Prices(Struct, frozen=True, forbid_unknown_fields=True):
    """USD per million tokens."""

    input: float
    output: float
    cache_write_5m: float
    cache_write_1h: float
    cache_read: float


class Capabilities(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Features that need the support of both the model and the platform."""

    system_messages: bool = False
    turn_scoped_system: bool = False
    tool_changes_by_reference: bool = False
    inline_tool_definitions: bool = False
    per_message_effort: bool = False
    tool_search: bool = False
    on_demand_compaction: bool = False
    threads: bool = False


class Model(Capabilities, frozen=True, kw_only=True):
    """The defaults describe an unknown model: unpriced, and trusted with nothing."""

    aliases: tuple[str, ...] = ()
    prices: Prices | None = None
    long_prompt_tokens: int | None = None
    long_prompt_prices: Prices | None = None
    min_cacheable_tokens: int = 1024
    context_window: int = 200_000
    max_output_tokens: int = 128_000
    bytes_per_token: float = 4.1
    default_effort: str | None = None
    prefix_check: Literal["none", "conditional", "enforced"] = "none"
    forced_tool_choice: bool = False
    keeps_earlier_thinking: bool = False
    later_system_overrides: bool = False
    heeds_text_after_tool_results: bool = False  # it obeys system text there, where some models distrust it
    prefill: bool = False
    ignores_system_messages: bool = False  # answers 200 to one, though the model never sees it
    strict_tool_limit: int = 20
    strict_optional_limit: int = 24  # optional parameters over all strict tools of a request
    strict_union_limit: int = 16  # parameters of a union type, likewise
    strict_takes_standard_keywords_only: bool = False  # it refuses other keywords in a strict schema
    tool_prompt_tokens: int = 286  # hidden text that the API adds when there are tools
    forced_tool_prompt_tokens: int = 406  # the same when tool_choice is "any" or "tool"
    deferred_prompt_tokens: int = 85  # hidden text that comes with the first deferred tool


class Platform(Capabilities, frozen=True, kw_only=True):
    """The defaults describe an unknown upstream, which may ignore inserted messages silently."""

    hosts: tuple[str, ...] = ()
    automatic_caching: bool = False
    cache_diagnostics: bool = False
    mcp_listing_pinning: bool = False
    collapses_tool_runs: bool = False
    server_side_fallback: bool = False
    bm25_search: bool = True  # its tool search takes queries in words as well as regular expressions
    counts_deferred_tools: bool = True  # its count_tokens accepts `defer_loading`


class Profile(Struct, frozen=True):
    """One model on one platform. `can` holds what both support."""

    model_id: str
    platform_name: str
    model: Model
    platform: Platform
    can: Capabilities
    known: bool

    def tokens(self, size_in_bytes: int) -> int:
        """An estimate: only the API can count tokens exactly."""
        return round(size_in_bytes / self.model.bytes_per_token)


def _shared(parts: Iterable[Capabilities]) -> Capabilities:
    parts = tuple(parts)
    return Capabilities(**{name: all(getattr(p, name) for p in parts) for name in Capabilities.__struct_fields__})


class Profiles:
    """All known models and platforms."""

    def __init__(self, models: dict[str, Model], platforms: dict[str, Platform]) -> None:
        self.models = models
        self.platforms = platforms
        self._ids = {alias: name for name, model in models.items() for alias in model.aliases} | {n: n for n in models}
        self.get = lru_cache(maxsize=256)(self._get)

    def _get(self, model: str, platform: str = "anthropic", fallbacks: tuple[str, ...] = ()) -> Profile:
        """The profile of `model`, weakened to what every one of `fallbacks` can do too."""
        name = self._ids.get(model) or self._ids.get(_CLOUD_WRAPPING.sub("", model).replace("@", "-"))
        facts = self.models[name] if name else Model()
        host = self.platforms.get(platform, Platform())
        others = [self.get(other, platform).model for other in fallbacks]
        if not all(other.later_system_overrides for other in others):
            facts = structs.replace(facts, later_system_overrides=False, heeds_text_after_tool_results=False)
        return Profile(name or model, platform, facts, host, _shared([facts, host, *others]), known=name is not None)

    def platform_of(self, host: str) -> str:
        for name, platform in self.platforms.items():
            if any(fnmatch(host, pattern) for pattern in platform.hosts):
                return name
        return UNKNOWN_PLATFORM
