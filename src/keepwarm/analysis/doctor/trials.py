"""One request of the doctor's, its answer, and the pieces from which the experiments write them."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from msgspec import Struct, field

from keepwarm.api.profiles import Profile
from keepwarm.api.prompt import THINKING_KINDS, Json
from keepwarm.api.usage import Usage

# The conversation that a trial belongs to. A plain one has no beta and no placeholder.
Form = Literal[
    "markers",
    "plain",
    "inline",
    "by reference",
    "turn-scoped",
    "effort",
    "invented result",
    "tagged text",
    "thinking",
    "after a question",
    "after tool results",
    "split text",
    "fan-out",
    "one hour",
]
Verdict = Literal[
    "written",
    "kept",
    "accepted",
    "thought",
    "heeded",
    "same",
    "expired",
    "missed",
    "ignored",
    "refused",
    "unthinking",
    "differs",
    "uncached",
    "unclear",
]
FIRST, UNCHANGED = "first request", "no change"
HEAD_WORD, LATE_WORD = "heron", "walrus"  # A reply with only the first shows that the model missed the second.
HEAD_RULE = f"Sign every reply with the word {HEAD_WORD}."
ADDED_RULE = f"Also sign every reply with the word {LATE_WORD}."
UNREAD_REPLY_TOKENS = 16
READ_REPLY_TOKENS = 400  # The model may think before it answers.
MARKER = {"type": "ephemeral"}
_LARGEST_CACHE_MINIMUM = 4096


class Trial(Struct, frozen=True):
    form: Form
    step: str
    body: Json  # without the model
    betas: tuple[str, ...] = ()
    placeholder: bool = False  # Its conversation began with the placeholder tool.
    is_control: bool = False  # It shows that the trials beside it could have come out the other way.
    repeat: int = 0  # Where the model's own choice is judged, the same trial is sent several times.
    echoes: bool = False  # Its second message is the reply to its conversation's first request.
    wait_seconds: float = 0  # before it is sent

    @property
    def conversation(self) -> tuple[Form, bool]:
        return self.form, self.placeholder


class TrialAnswer(Struct, frozen=True):
    usage: Usage = field(default_factory=Usage)
    content: list[Json] = field(default_factory=list)
    refusal: str | None = None  # the message of a 400
    cost_usd: float | None = 0.0

    @property
    def has_thinking(self) -> bool:
        return any(block["type"] in THINKING_KINDS for block in self.content)

    def says(self, word: str) -> bool:
        return any(word in block["text"].lower() for block in self.content if block["type"] == "text")


class TrialResult(Struct, frozen=True):
    trial: Trial
    answer: TrialAnswer
    verdict: Verdict


Earlier = Mapping[str, TrialResult]  # the results so far in one conversation, by their steps


class Subject(NamedTuple):
    """What a run examines."""

    model: str
    profile: Profile
    nonce: str  # It keeps the cache entries of earlier runs away.
    waits: bool = False  # There is time to see a five-minute entry expire.

    def cacheable_text(self, name: str) -> str:
        """It is long enough to be cached, and shares no entry with a text of another name."""
        minimum = self.profile.model.min_cacheable_tokens if self.profile.known else _LARGEST_CACHE_MINIMUM
        return f"Check {self.nonce}, {name}.\n\n" + "This text only fills the cache. " * (minimum // 6)


def text(words: str) -> Json:
    return {"type": "text", "text": words}


def message(role: str, *blocks: Json | str) -> Json:
    return {"role": role, "content": [text(block) if isinstance(block, str) else block for block in blocks]}


def tool(name: str, subject: str = "an order") -> Json:
    schema = {"type": "object", "properties": {"query": {"type": "string", "description": "What to look for."}}}
    return {"name": name, "description": f"Finds {subject} by its number or its customer.", "input_schema": schema}


def definition_of(added: Json) -> Json:
    return {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": added}}


def tool_exchange(*results: str | list[Json]) -> list[Json]:
    """The model calls the tool `find` once for each of these results, and gets them."""
    by_id = {f"toolu_doctor_{number}": result for number, result in enumerate(results)}
    calls = [{"type": "tool_use", "id": name, "name": "find", "input": {}} for name in by_id]
    answers = [{"type": "tool_result", "tool_use_id": name, "content": result} for name, result in by_id.items()]
    return [message("assistant", *calls), message("user", *answers)]
