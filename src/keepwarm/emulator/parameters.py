"""The API's refusals over top-level parameters and cache markers."""

from keepwarm.api.limits import MAX_MARKERS
from keepwarm.api.prompt import BINDING_BETA, UNMARKABLE_KINDS, Reading
from keepwarm.emulator.call import ApiError, Submission

EXTRA = "Extra inputs are not permitted"
_MARKER_KEY_BETAS = {"scope": "prompt-caching-scope", "evict_on_complete": "prompt-caching-evict"}


def check_parameters(call: Submission) -> None:
    _check_availability(call)
    _check_thinking_and_tool_choice(call)
    _check_max_tokens(call)


def _check_availability(call: Submission) -> None:
    request, profile = call.request, call.profile
    if rejected := call.betas.intersection(call.rules.rejected_betas):
        names = ", ".join(f"`{beta}`" for beta in sorted(rejected))
        raise ApiError(f"Unexpected value(s) {names} for the `anthropic-beta` header.")
    available = {
        "cache_control": profile.platform.automatic_caching,
        "diagnostics": profile.platform.cache_diagnostics,
        "compaction": profile.can.on_demand_compaction and call.has_beta("compact", "2026-09-04"),
        "fallbacks": profile.platform.server_side_fallback and call.has_beta("server-side-fallback") and not call.batch,
        "mcp_servers": (call.has_beta("mcp-client") and not call.counts) or not request.get("mcp_servers"),
    }
    for name, is_available in available.items():
        if not is_available and request.get(name) is not None:
            raise ApiError(f"{name}: {EXTRA}")
    if request.get("compaction") and request.get("context_management"):
        raise ApiError("compaction: cannot be combined with context_management")


def _forces_a_tool(call: Submission) -> bool:
    return (call.request.get("tool_choice") or {}).get("type") in ("any", "tool")


def _check_thinking_and_tool_choice(call: Submission) -> None:
    profile, thinking = call.profile, call.request.get("thinking") or {}
    if thinking.get("block_binding") and (
        BINDING_BETA not in call.betas or thinking["type"] in ("disabled", "between_tools")
    ):
        raise ApiError(f"thinking.{thinking['type']}.block_binding: {EXTRA}")
    forced = _forces_a_tool(call)
    if forced and profile.known and not profile.model.forced_tool_choice:
        raise ApiError('tool_choice: type "tool" and "any" are not supported for this model.')
    if forced and thinking.get("type") == "enabled":
        raise ApiError("Thinking may not be enabled when tool_choice forces tool use.")


def _check_max_tokens(call: Submission) -> None:
    request, profile = call.request, call.profile
    max_tokens, limit = request.get("max_tokens"), profile.model.max_output_tokens
    if max_tokens and max_tokens > limit and not call.has_beta("output-300k"):
        raise ApiError(
            f"max_tokens: {max_tokens} > {limit}, which is the maximum allowed number of output tokens "
            f"for {profile.model_id}"
        )
    if max_tokens == 0:
        conflicts = {
            "stream": request.get("stream"),
            'thinking.type "enabled"': (request.get("thinking") or {}).get("type") == "enabled",
            "output_config.format": (request.get("output_config") or {}).get("format"),
            "a forced tool_choice": _forces_a_tool(call),
            "a batch": call.batch,
        }
        for name, present in conflicts.items():
            if present:
                raise ApiError(f"max_tokens: 0 cannot be used with {name}")


def check_markers(call: Submission, reading: Reading) -> None:
    for block in reading.blocks:
        if block.ttl and not block.markable:
            what = f"{block.kind} blocks" if block.kind in UNMARKABLE_KINDS else "empty text blocks"
            raise ApiError(f"{block.path}: cache_control cannot be set for {what}")
    markers = [(f"{path}.cache_control", marker) for path, marker in reading.markers]
    if automatic := call.request.get("cache_control"):
        markers.append(("cache_control", automatic))
        last = next((block for block in reversed(reading.blocks) if block.shown and block.markable), None)
        if last and last.ttl not in (None, automatic.get("ttl") or "5m"):
            raise ApiError(f"cache_control: the top-level ttl differs from that of the marker on {last.path}")
    if markers and call.rules.caching_disabled:
        raise ApiError(f"{markers[0][0]}: prompt caching is disabled for this project. Remove cache_control.")
    if len(markers) > MAX_MARKERS:
        raise ApiError(f"A maximum of {MAX_MARKERS} blocks with cache_control may be provided. Found {len(markers)}.")
    seen_5m = False
    for path, marker in markers:
        for key, beta in _MARKER_KEY_BETAS.items():
            if key in marker and not call.has_beta(beta):
                raise ApiError(f"{path}.ephemeral.{key}: {EXTRA}")
        if marker.get("ttl") != "1h":
            seen_5m = True
        elif seen_5m:
            raise ApiError(
                f"{path}.ttl: a ttl='1h' cache_control block must not come after a ttl='5m' cache_control block"
            )
