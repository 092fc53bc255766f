"""What a model reads as its system prompt in a wire request, worked out from the client's own statements.

Nothing here knows the wording of keepwarm's lead-ins. A lead-in is whatever is left of an inserted message once the
whole prompts, whole declared parts and clock lines in it are taken out.
"""

from dataclasses import dataclass, field

from tests.support.prompts import BOUNDARY, TAG
from tests.support.world import blocks


def tidy(words):
    """The boundary line and blank lines carry no meaning. Indentation does."""
    return "\n".join(line for line in words.split("\n") if line.strip() not in ("", BOUNDARY))


def text_of(content):
    """Blocks are joined with nothing, as the model reads them."""
    return tidy("".join(block.get("text", "") for block in blocks({"content": content})))


@dataclass
class Reading:
    """A lead-in may quote what it replaces, so the part or clock in force is one of a set."""

    prompts: list = field(default_factory=list)  # each whole prompt on show; the last is in force
    parts: list = field(default_factory=list)
    clocks: set = field(default_factory=set)
    times: list = field(default_factory=list)  # of each clock on show

    def take_prompt(self, stated):
        self.prompts.append(stated)
        self.parts = [{stated.without_clock(part)} for part in stated.parts]
        self.clocks = {stated.clock}
        self.times.append(stated.time)


class Reader:
    """Is told of each request's statement in turn, and reads its wire form."""

    def __init__(self):
        self.prompts, self.clocks = {}, {}
        self.parts = [{}, {}, {}]
        self.first_seen = {}  # the statement that each inserted text first came with

    def read(self, stated, result):
        self.prompts.setdefault(tidy(stated.text), stated)
        if stated.clock:
            self.clocks.setdefault(stated.clock, stated)
        for known, part in zip(self.parts, stated.parts, strict=True):
            if part:
                known.setdefault(part, stated)

        # The model reads nothing of a request that is refused.
        head = tidy(result.seen.system_text) if result.status == 200 else text_of(result.wire["system"])
        reading = Reading()
        assert head in self.prompts, f"the top-level prompt is none that the client stated: {head!r}"
        reading.take_prompt(self.prompts[head])
        messages = result.wire["messages"]
        last_spoken = max(index for index, message in enumerate(messages) if message["role"] == "user")
        for index, message in enumerate(messages):
            is_cleared = "clear_at" in message and index < last_spoken
            if message in result.inserted and not is_cleared and (said := text_of(message["content"])):
                self._take(reading, said, self.first_seen.setdefault(said, []), stated)
        return reading

    def _take(self, reading, said, occasions, stated):
        if stated not in occasions:
            occasions.append(stated)
        rest, prompts = _take_out(said, self.prompts)
        for whole in prompts[:1]:
            reading.take_prompt(whole)
        quotable = set()
        for place, known in enumerate(self.parts):
            quotable.update(*map(TAG.findall, reading.parts[place]))
            rest, found = _take_out(rest, known)
            if found:
                reading.parts[place] = {one.without_clock(one.parts[place]) for one in found}
            if clocks := {one.clock for one in found if one.clock and one.clock in one.parts[place]}:
                reading.clocks = clocks
            if any(not occasion.parts[place] for occasion in occasions[:1]):
                reading.parts[place] = reading.parts[place] | {""}  # Only a lead-in can say that a part has gone.
        rest, found = _take_out(rest, self.clocks)
        if found:
            reading.clocks = {one.clock for one in found}
            reading.times += [one.time for one in found]
        assert set(TAG.findall(rest)) <= quotable, f"an excerpt was carried: {said!r}"
        assert rest.strip(), f"text was carried with no lead-in: {said!r}"


def _take_out(said, known):
    found = []
    for piece in sorted(known, key=len, reverse=True):
        if piece in said:
            said = said.replace(piece, "")
            found.append(known[piece])
    return said, found
