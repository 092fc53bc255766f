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
TURN_SCOPED_BETA = "mid-conversation-system-clear-at-2026-08-21"
MCP_LISTING_BETA = "mcp-client-2026-09-15"

UNKNOWN_PLATFORM = "unknown"
DEFAULT_FALLBACKS = "default"  # in place of a list, it leaves the choice of model to the server

# Clouds and clients wrap the model id: us.anthropic.ID-v1:0 on Bedrock, ID@DATE on Vertex, ID-fast on Foundry.
_WRAPPED_ID = re.compile(
    r"(?:(?:.*/)?(?:(?P<region>[a-z-]+)\.)?anthropic[./])?(?P<id>[^./]+?)(?P<fast>-fast)?"
    r"(?:@default|@latest)?(?:-v\d+(?::\d+)?)?(?::\d+k)?(?:\[1m\])?"
)
_LONGEST_ID = 2048


class Prices(Struct, frozen=True, forbid_unknown_fields=True):
    """USD per million tokens."""

    input: float
    output: float
    cache_write_5m: float
    cache_write_1h: float
    cache_read: float


class Capabilities(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Features that need the support of both the model and the platform."""

    system_messages: bool = False  # it takes `role: "system"` among the messages
    turn_scoped_system: bool = False  # a system message can end with its turn, by `clear_at`
    tool_changes_by_reference: bool = False  # a system message can offer or withdraw a tool that is in `tools`
    inline_tool_definitions: bool = False  # a system message can define a tool
    per_message_effort: bool = False  # a system message can change the effort
    tool_search: bool = False  # it takes deferred tools, and references that load them
    on_demand_compaction: bool = False  # a request can ask for a summary, by `compaction`
    threads: bool = False  # the server can hold the history
    # The next two are used only under `workarounds`.
    invented_tool_results: bool = False  # the result of a call that it never made can load a deferred tool
    tagged_system_text: bool = False  # it obeys an announced tag in the user turn, at least as well as a system message


class Model(Capabilities, frozen=True, kw_only=True):
    """The defaults describe an unknown model: unpriced, and trusted with nothing."""

    aliases: tuple[str, ...] = ()  # other ids of the same model
    prices: Prices | None = None  # the list prices
    long_prompt_tokens: int | None = None  # a longer prompt, cached tokens included, pays `long_prompt_prices`
    long_prompt_prices: Prices | None = None  # for the whole of such a request
    fast_price_factor: float = 2  # on every token in fast mode
    regional_price_factor: float = 1.1  # on every token of a request that is kept to one region
    web_search_usd: float = 0.01  # for each search
    default_fallbacks: tuple[str, ...] = ()  # the models among which `fallbacks: "default"` chooses
    min_cacheable_tokens: int = 1024  # a shorter prefix is silently left uncached
    context_window: int = 200_000  # the longest prompt, in tokens
    max_output_tokens: int = 128_000  # the largest `max_tokens`
    bytes_per_token: float = 4.1  # its tokenizer's average, for estimates
    default_effort: str | None = None  # stating this effort is the same as stating none
    prefix_check: Literal["none", "conditional", "enforced"] = "none"  # whether stale thinking is a 400
    signs_tool_order: bool = False  # thinking becomes stale when the same tools come in another order
    forced_tool_choice: bool = False  # it takes a `tool_choice` of "any" or "tool"
    keeps_earlier_thinking: bool = False  # thinking stays in the prompt after new user input
    later_system_overrides: bool = False  # a system message outranks a contrary system prompt
    heeds_text_after_tool_results: bool = False  # it obeys system text there, where some models distrust it
    text_after_a_question_stops_thinking: bool = False  # system text straight after one can make it answer unthinking
    prefill: bool = False  # a request may end with the start of the reply
    ignores_system_messages: bool = False  # answers 200 to one, though the model never sees it
    strict_tool_limit: int = 20  # strict tools in one request
    strict_optional_limit: int = 24  # optional parameters over all strict tools of a request
    strict_union_limit: int = 16  # parameters of a union type, likewise
    strict_takes_standard_keywords_only: bool = False  # it refuses other keywords in a strict schema
    tool_prompt_tokens: int = 286  # hidden text that the API adds when there are tools
    forced_tool_prompt_tokens: int = 406  # the same when tool_choice is "any" or "tool"
    deferred_prompt_tokens: int = 85  # hidden text that comes with the first deferred tool

    @property
    def binds_thinking(self) -> bool:
        """Its thinking is signed over the prompt before it, so a change there can make it a 400."""
        return self.prefix_check != "none"


class Platform(Capabilities, frozen=True, kw_only=True):
    """The defaults describe an unknown upstream, which may ignore inserted messages silently."""

    hosts: tuple[str, ...] = ()  # patterns of the host names that mean this platform
    automatic_caching: bool = False  # it takes a top-level `cache_control`
    cache_diagnostics: bool = False  # it takes `diagnostics`, and says why the cache missed
    mcp_listing_pinning: bool = False  # a reply can pin an MCP server's list of tools
    collapses_tool_runs: bool = False  # a run of tool calls, or of results, is one position in the lookback
    server_side_fallback: bool = False  # it takes `fallbacks`
    regional_urls_cost_more: bool = False  # any location but "global" pays `regional_price_factor`
    effort_models: tuple[str, ...] | None = None  # if only these models have `per_message_effort` here
    models_without_automatic_caching: tuple[str, ...] = ()  # exceptions here; an unknown model may be one of them
    bm25_search: bool = True  # on every model, its tool search takes words as well as regular expressions
    bm25_models: tuple[str, ...] = ()  # the models on which it does, where not all do
    telemetry_name: str = "anthropic"  # `gen_ai.provider.name`, as the SDK gives it
    counts_deferred_tools: bool = True  # its count_tokens accepts `defer_loading`
    takes_only_markers: bool = False  # keepwarm may move markers and order tools, but change no block
    joins_text_blocks: bool = True  # it puts nothing between adjacent text blocks, so a text may be split
    marks_unknown_models: bool = True  # false where it also serves other makers' models, which refuse markers
    takes_refreshes: bool = True  # a request may ask for no output, as keep-alive's do
    aws_service: str = ""  # the name that a SigV4 signature is made for


class Profile(Struct, frozen=True):
    """One model on one platform. `can` holds what both support."""

    model_id: str
    platform_name: str
    model: Model
    platform: Platform
    can: Capabilities
    known: bool
    fast_id: bool = False  # the id that was asked for means fast mode
    regional_id: bool = False  # it keeps the request to one region

    def tokens(self, size_in_bytes: int) -> int:
        """An estimate: only the API can count tokens exactly."""
        return round(size_in_bytes / self.model.bytes_per_token)


def _shared(parts: Iterable[Capabilities]) -> Capabilities:
    parts = tuple(parts)
    return Capabilities(**{name: all(getattr(p, name) for p in parts) for name in Capabilities.__struct_fields__})


def _weakest(model: Model, others: list[Model]) -> Model:
    """What holds whichever of them answers."""
    if not others:
        return model
    limits = ("strict_tool_limit", "strict_optional_limit", "strict_union_limit")
    habits = ("later_system_overrides", "heeds_text_after_tool_results")
    models = model, *others
    weakest = {name: min(getattr(each, name) for each in models) for name in limits + habits}
    stops_thinking = any(each.text_after_a_question_stops_thinking for each in models)
    return structs.replace(model, **weakest, text_after_a_question_stops_thinking=stops_thinking)


class Profiles:
    """All known models and platforms."""

    def __init__(self, models: dict[str, Model], platforms: dict[str, Platform]) -> None:
        self.models = models
        self.platforms = platforms
        self._ids = {alias: name for name, model in models.items() for alias in model.aliases} | {n: n for n in models}
        self.get = lru_cache(maxsize=256)(self._get)

    def _get(self, model: str, platform: str = "anthropic", fallbacks: tuple[str, ...] = ()) -> Profile:
        """The profile of `model`, weakened to what every one of `fallbacks` can do too."""
        name, fast, regional = self._resolve(model)
        facts = self.models[name] if name else Model()
        host = self.platforms.get(platform, Platform())
        named = [each for one in fallbacks for each in (facts.default_fallbacks if one == DEFAULT_FALLBACKS else [one])]
        others = [self.get(other, platform) for other in named]
        can = _shared([facts, host, *(other.can for other in others)])
        if host.effort_models is not None and name not in host.effort_models:
            can = structs.replace(can, per_message_effort=False)
        if (exceptions := host.models_without_automatic_caching) and (name is None or name in exceptions):
            host = structs.replace(host, automatic_caching=False)
        facts = _weakest(facts, [other.model for other in others])
        return Profile(name or model, platform, facts, host, can, name is not None, fast, regional)

    def _resolve(self, model: str) -> tuple[str | None, bool, bool]:
        """The model's entry, and whether the id means fast mode and one region. A listed id means neither."""
        if model in self._ids or len(model) > _LONGEST_ID or not (parts := _WRAPPED_ID.fullmatch(model)):
            return self._ids.get(model), False, False
        name = self._ids.get(parts["id"].replace("@", "-"))
        return name, bool(parts["fast"]), parts["region"] not in (None, "global")

    def platform_of(self, host: str) -> str:
        for name, platform in self.platforms.items():
            if any(fnmatch(host, pattern) for pattern in platform.hosts):
                return name
        return UNKNOWN_PLATFORM
