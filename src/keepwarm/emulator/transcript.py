"""The text that the model reads. Adjacent text blocks are joined with nothing, so a lost line break shows."""

from itertools import groupby
from typing import NamedTuple

from keepwarm.api.prompt import Reading


class Passage(NamedTuple):
    """A run of adjacent text blocks in one message."""

    message: int  # its index in `messages`
    role: str
    text: str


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
