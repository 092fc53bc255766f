"""Behaviour that the API leaves open and that profiles do not describe."""

from msgspec import Struct


class Rules(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The keyword options of `Emulator`. docs/emulator.md describes each.

    Some assumptions have no keyword. A change of betas, thinking mode, top-level effort or output format loses the
    whole cache. Each tool change takes a lookback position, and each reference is billed as its definition. A removed
    strict tool still counts toward the strict limits. Only a tool in `tools` that is still on offer can be forced.
    String content equals one text block, because Claude Code swaps the two as its marker moves.
    """

    deferred_preamble: bool = True
    tool_change_preamble: bool = True
    preamble_binds_thinking: bool = False
    tool_changes_keep_cache: bool = True
    system_messages_keep_cache: bool = True
    tool_changes_keep_thinking: bool = True
    system_messages_keep_thinking: bool = True
    tool_order_binds_thinking: bool = False
    ignores_system_messages: bool = False
    later_system_overrides: bool = True
    heeds_text_after_tool_results: bool = True
    text_after_a_question_stops_thinking: bool = False
    text_block_separator: str = ""
    collapses_tool_runs: bool = True
    conditional_prefix_check: bool = True
    accepts_foreign_signatures: bool = False
    search_reoffers_removed: bool = False
    lists_iterations: bool = False
    latency_seconds: float = 0
    first_token_seconds: float = 0
    caching_disabled: bool = False
    keeps_entries: bool = True
    keys_are_organizations: bool = False
    honours_1h: bool = True
    keeps_1h: bool = True
    not_inline: tuple[str, ...] = ("computer_",)
    rejected_betas: tuple[str, ...] = ()
    aws_secrets: dict[str, str] = {}
