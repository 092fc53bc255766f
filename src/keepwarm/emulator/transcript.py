"""The text that the model reads. Adjacent text blocks are joined with nothing, so a lost line break shows."""

from itertools import groupby, pairwise
from typing import NamedTuple

from keepwarm.api.prompt import Json, Reading, blocks_of


class Passage(NamedTuple):
    """A run of adjacent text blocks in one message."""

    message: int  # its index in `messages`
    role: str
    text: str


def with_separators(request: Json, separator: str) -> Json:
    """The request as an upstream reads it that puts `separator` between adjacent text blocks."""
    if not separator:
        return request

    def separated(content: str | list[Json] | None) -> list[Json]:
        blocks = blocks_of(content)
        return blocks[:1] + [
            block | {"text": separator + block["text"]} if before["type"] == block["type"] == "text" else block
            for before, block in pairwise(blocks)
        ]

    messages = [message | {"content": separated(message["content"])} for message in request["messages"]]
    return request | {"system": separated(request.get("system")), "messages": messages}


def system_text(reading: Reading) -> str:
    return "".join(block.source["text"] for block in reading.blocks if block.segment == "system")


def passages(reading: Reading) -> list[Passage]:
    shown = [block for block in reading.blocks if block.segment == "messages" and block.shown]
    runs = groupby(shown, lambda block: (block.message, block.role, block.kind))
    return [
        Passage(message, role, "".join(block.source["text"] for block in run))
        for (message, role, kind), run in runs
        if kind == "text"
    ]
