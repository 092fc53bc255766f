"""How a change is said at the tail. The API's own way is a system message, and a feature may bring another."""

from typing import Any, NamedTuple

from keepwarm.api.profiles import Profile
from keepwarm.api.request import Request
from keepwarm.api.writing import effort_directive, system_message
from keepwarm.rewrite.placement import Tail, find_tail
from keepwarm.rewrite.state import Parent


class News(NamedTuple):
    """What there is to say."""

    statements: tuple[str, ...]
    effort: str | None
    tool_blocks: list[dict[str, Any]]
    tool_names: list[str]


class Said(NamedTuple):
    """A message to insert before the client's message `at`."""

    at: int
    source: bytes
    has_the_statements: bool = False


class Voice:
    """System messages, as far as the profile allows them."""

    has_its_own_text = (
        False  # It says system text in a form that the model obeys, whatever it makes of system messages.
    )
    only_adds_tools = False  # It can load a new custom tool on any model, and make no other tool change.

    def tail(self, request: Request, parent: Parent | None, profile: Profile) -> Tail:
        return find_tail(request, parent, profile.model)

    def say(self, request: Request, tail: Tail, news: News) -> list[Said]:
        said = []
        if news.effort and tail.effort is not None:
            said.append(Said(tail.effort, effort_directive(news.effort)))
        at = tail.text if news.statements else tail.tools
        if at is not None and (news.statements or news.tool_blocks):
            said.append(Said(at, system_message(news.tool_blocks, news.statements), bool(news.statements)))
        return said
