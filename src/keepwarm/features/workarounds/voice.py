"""Saying a change in the user's turn, on a model that takes no system messages or distrusts them."""

from dataclasses import replace

from keepwarm.api.profiles import Profile
from keepwarm.api.request import Request
from keepwarm.features.workarounds.wording import invented_exchange, tagged_message
from keepwarm.rewrite.inputs import Inputs
from keepwarm.rewrite.placement import Tail, forgets_its_thinking, open_user_turn
from keepwarm.rewrite.state import Parent
from keepwarm.rewrite.voice import News, Said, Voice


class InTheUsersTurn(Voice):
    """Text goes in an announced tag, and a new tool is loaded by an invented result."""

    def __init__(self, inputs: Inputs) -> None:
        can = inputs.profile.can
        self.has_its_own_text = bool(inputs.preface.announcement) and can.tagged_system_text
        takes_tool_changes = can.system_messages and can.tool_changes_by_reference
        # An invented turn would lack the thinking that a budget demands.
        can_invent = inputs.options.workarounds and can.invented_tool_results and not inputs.request.has_thinking_budget
        self.only_adds_tools = can_invent and not takes_tool_changes

    def tail(self, request: Request, parent: Parent | None, profile: Profile) -> Tail:
        """Both forms continue the user's turn, so they need one that is open."""
        tail, at = super().tail(request, parent, profile), open_user_turn(request, parent)
        if self.has_its_own_text:
            tail = replace(
                tail, text=None if at is None or forgets_its_thinking(request, profile.model, at) else at + 1
            )
        return replace(tail, tools=None) if self.only_adds_tools and at is None else tail

    def say(self, request: Request, tail: Tail, news: News) -> list[Said]:
        """The tag continues the user's turn, so it comes first. The invented call ends that turn, so it comes last."""
        first, last = [], []
        if self.has_its_own_text and news.statements and tail.text is not None:
            first = [Said(tail.text, tagged_message(news.statements), has_the_statements=True)]
            news = news._replace(statements=())
        if self.only_adds_tools and news.tool_blocks and tail.tools is not None:
            unique_id = f"load_{request.prefix(tail.tools):016x}"
            last = [Said(tail.tools, source) for source in invented_exchange(unique_id, news.tool_names)]
            news = news._replace(tool_blocks=[])
        return [*first, *super().say(request, tail, news), *last]
