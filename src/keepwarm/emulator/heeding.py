"""Which instructions the unscripted model follows.

It understands one: "Sign every reply with the word X." A later one takes the place of those before it, unless it
begins with "Also". That is enough to show from outside which text an upstream lets the model act on.
"""

import re

from keepwarm.api.prompt import Block
from keepwarm.emulator.admission import Admitted

_PHRASE = "every reply with the word"
_INSTRUCTION = re.compile(rf"(?:(?P<adds>Also sign)|Sign) {_PHRASE} (?P<word>\w+)\.")


def words_to_sign_with(admitted: Admitted) -> list[str]:
    rules, model = admitted.call.rules, admitted.call.profile.model
    can_override = rules.later_system_overrides and model.later_system_overrides
    heeds_after_results = rules.heeds_text_after_tool_results and model.heeds_text_after_tool_results
    words: list[str] = []
    follows_results = False
    for block in admitted.reading.blocks:
        if block.role == "user":
            follows_results = block.kind == "tool_result"
        is_later = block.role == "system"
        if not _is_visible_text(block) or (is_later and follows_results and not heeds_after_results):
            continue
        text = block.source["text"]
        for found in _INSTRUCTION.finditer(text) if _PHRASE in text else ():  # The pattern is slow on long texts.
            if found["adds"]:
                words.append(found["word"])
            elif can_override or not is_later:
                words = [found["word"]]
    return words


def skips_thinking(admitted: Admitted) -> bool:
    """Whether system text straight after the user's question makes it answer without thinking."""
    if not admitted.call.rules.text_after_a_question_stops_thinking:
        return False
    blocks = admitted.reading.blocks
    asked = max((index for index, block in enumerate(blocks) if block.role != "system"), default=0)
    is_a_question = (blocks[asked].role, blocks[asked].kind) == ("user", "text")
    return is_a_question and any(map(_is_visible_text, blocks[asked + 1 :]))


def _is_visible_text(block: Block) -> bool:
    return block.kind == "text" and block.shown and block.role != "assistant"
