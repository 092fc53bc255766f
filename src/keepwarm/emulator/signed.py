"""A request as the thinking check sees it, which forgives more than the cache does."""

from typing import Any

from xxhash import xxh3_128_digest

from keepwarm.api.prompt import TOOL_CHANGE_KINDS, Block, Json, Reading, blocks_of, tool_key
from keepwarm.emulator.rules import Rules

_TOOL_DEFAULTS = {
    "description": "",
    "strict": False,
    "defer_loading": False,
    "input_examples": [],
    "allowed_callers": ["direct"],
}


def is_blank(source: Json) -> bool:
    return source.get("type") == "text" and not source["text"].strip()


class SignedReading(Reading):
    """The same blocks as a `Reading`, with digests that are blind to outer white space and to stated defaults."""

    def tools_digest(self, rules: Rules) -> bytes:
        """The tools count as a set. A deferred one counts only where a message names it."""
        digests = [block.digest for block in self._segment("tools")]
        if not rules.tool_order_binds_thinking:
            digests.sort()
        if not rules.tool_changes_keep_thinking:
            digests += [block.digest for block in self.blocks if block.kind in TOOL_CHANGE_KINDS]
        return xxh3_128_digest(b"".join(digests))

    def system_digest(self, rules: Rules) -> bytes:
        """The system prompt counts block by block, so splitting a block is a change."""
        blocks = self._segment("system")
        if not rules.system_messages_keep_thinking:
            blocks += [block for block in self.blocks if block.role == "system" and block.kind not in TOOL_CHANGE_KINDS]
        return xxh3_128_digest(b"".join(block.digest for block in blocks))

    def _segment(self, segment: str) -> list[Block]:
        return [block for block in self.blocks if block.segment == segment and not is_blank(block.source)]

    def _tool(self, tool: Json, path: str, spellings: list[Any]) -> tuple[Json, float]:
        stated = {key: value for key, value in tool.items() if value != _TOOL_DEFAULTS.get(key)}
        return super()._tool(stated, path, spellings)

    def _part(self, source: Json, path: str, spellings: list[Any]) -> tuple[Any, float]:
        kind = source.get("type")
        if kind == "text":
            source = {**source, "text": source["text"].strip()}
        elif kind == "tool_result":
            source = {**source, "content": [part for part in blocks_of(source.get("content")) if not is_blank(part)]}
        elif kind == "tool_removal":
            source = {**source, "named": self._expand(self._declared.get(tool_key(source["tool"])), spellings)[0]}
        return super()._part(source, path, spellings)

    def _tokens(self, text: bytes) -> float:
        """Nothing is billed from this reading."""
        return 0
