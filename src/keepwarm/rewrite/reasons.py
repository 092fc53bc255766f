"""Why a request was sent as it was. Programs read the code, and all the words for people are here.

The words go into the `keepwarm-reason` header, the log and the ledger, so they quote no prompt text.
"""

from enum import Enum, unique

from msgspec import Struct

_NAME_THE_USER = "name the user with the keepwarm-user header"
_DECLARE_IT = 'to keep the cache, declare that text with a volatile pattern or set instructions = "supersede"'


class Reason(Struct, frozen=True):
    code: str  # the name of a `Why`
    arguments: "tuple[str | Reason, ...]" = ()

    def __str__(self) -> str:
        if self.code == Why.several.name:
            return ", ".join(map(str, self.arguments))
        return Why[self.code].value.format(*self.arguments)

    def is_because(self, why: "Why") -> bool:
        return self.code == why.name


@unique
class Why(Enum):
    """The names are stored in ledgers and recordings, so they must never change. The words may."""

    def __call__(self, *arguments: str | Reason) -> Reason:
        return Reason(self.name, arguments)

    # What the client changed.
    tool_added = "the tool {0} was added"
    tool_removed = "the tool {0} was removed"
    tool_changed = "the tool {0} was redefined"
    tool_restated = "the tool {0} was stated again"
    a_tool_changed = "a tool was removed or changed"
    tool_order = "the tools came in another order"
    first_deferred_tool = "the first deferred tool was declared"
    system_changed = "the system prompt changed"
    system_changed_at = "the system prompt changed at {0}"
    history_changed = "an earlier message changed"
    compaction = "the history was compacted"
    model_changed = "the model changed"
    betas_changed = "the anthropic-beta header changed"
    marker_changed = "the cache markers changed"
    parameter_changed = "the parameter {0} changed"
    a_parameter_changed = "a parameter changed"
    waits = "{0} (this waits until the paused turn ends)"
    text_waits = "{0} (this waits for a turn after which the model takes system text)"
    as_sent = "{0} (passed on as sent)"
    more_changes = "and there are {0} more changes"
    several = "{0}, {1}"

    # Why there was no rebase.
    first_request = "the first request of a conversation"
    no_change = "no change"
    still_altered = "no new change; {0}"
    still_carrying = "earlier changes are still sent as later messages"
    still_prepared = "the placeholder tool or beta headers that later changes need are still added"
    still_split = "long text is still split into blocks"
    still_stripped = "earlier thinking is still left out"
    still_in_first_form = "the tools and system prompt are still written as they first were"
    effort_waits = "the change of effort waits for new user input, since making it now would invalidate the thinking"
    repeats = "it resumes or retries an earlier request, so it is sent as that one was"
    thread = "the server holds this thread, so the request is passed on as sent"
    uncountable = "this platform cannot count a request with deferred tools, so it is passed on as sent"
    batch_item = "a batch item is passed on as sent, since no later request could be linked to it"
    repeats_unseen = "it resumes or retries a request that keepwarm did not see, so it is passed on as sent"
    stored_late = "the store was unavailable, so the request was sent without it and recorded afterwards"
    in_words = "{0}"  # a note on the markers, or a reason that an earlier release recorded

    # Why a change could not be carried. The first argument is the change.
    unknown_platform = "{0}, and keepwarm does not know what this upstream accepts; set --platform"
    unknown_model = "{0}, and the model is unknown; describe it under [models] in keepwarm.toml"
    unsupported = "{0}, and this model or platform, or a fallback model, cannot take it mid-conversation"
    rejected_lately = "{0}, and the upstream lately refused such a change mid-conversation"
    keeps_missing = "{0}, and on this upstream such a change keeps missing the cache"
    paused_turn = "{0} during a paused turn, where the API allows no change of tools"
    fixed_type = "{0}, and a tool of its type cannot change mid-conversation"
    server_changed_by_client = "{0}, and the client has itself changed single tools of that MCP server"
    name_taken = "{0} under a name that another kind of tool had"
    only_own_tools = "{0}, and this model can be given only new tools that the client runs itself"
    cannot_redefine = "{0}, and on this platform, or for a tool of its type, a message cannot hold a new definition"
    cannot_defer = "{0}, and it cannot be declared with defer_loading, which adding it here needs"
    cannot_unload = "{0}, and on this model nothing can take a loaded tool back"
    still_searchable = "{0}, and the model's tool search could find it for as long as it is declared"
    instructions_off = '{0}, and instructions = "off"; "safe" or "supersede" would keep the cache'
    cannot_override = "{0}, and on this model later system text does not override earlier text"
    reworded = f"{{0}}, where text was removed or reworded; {_DECLARE_IT}"
    reworded_unnamed = f"{{0}}, where text was removed or reworded; {_DECLARE_IT}, and {_NAME_THE_USER}"
    own_system_message = "{0}, and restating it would overrule the request's own system message"
    would_stop_thinking = "{0}, and this model may skip its thinking if system text follows the question"

    # Other reasons for a rebase.
    unproven = f"keepwarm cannot prove that the earlier requests were this user's; {_NAME_THE_USER}"
    handed_on = f"the request drops system text or a tool that may have been another person's; {_NAME_THE_USER}"
    state_lost = "keepwarm has no record of this conversation, so it is sent as keepwarm would have begun it"
    bypassed = "some of this conversation's requests did not pass through keepwarm, so it starts again from this one"
    route_rejected = "the upstream rejected what keepwarm added ({0})"
    withdrawn = "a definition of the tool {0} was rejected or rolled back, so its text must leave the request"
    cannot_read_carried = "this model, or a fallback model, cannot take the changes that were sent earlier"
    unsigned_change = "the change leaves thinking valid, so it is passed on and keepwarm stays safe to remove"
    not_prepared = "the tools changed in a conversation that was not set up for tool changes; it is now"
    late_deferred_tools = "deferred tools arrived in a conversation that began without tools"
    became_deferred = "the tool {0} became deferred, and a tool search could not find it once it was removed"
    forced_tool = "tool_choice forces the tool {0}, which is not among the tools that the conversation began with"
    server_removed = "the MCP server {0} was removed, and no mcp_tool_listing in the history says what tools it had"
    server_uncountable = "an MCP server was removed, and count_tokens refuses the entry that would stand in for it"
    too_many_strict_tools = "with the tools that were removed or replaced, the strict tools would pass the API's limits"
    too_many_added_tools = "the tools that were added mid-conversation are close to the API's limit on their size"
    context_window = "the changes that were sent so far take too much of the context window"
    system_block_changed = "a system block changed in more than its text"
    system_removed = "the system prompt was removed"
    no_place_for_text = "the system prompt changed at a point where the API refuses, or this model distrusts, new text"
    may_be_summarised = "the server may summarise this request, which would drop the system text that was sent later"
    effort_unsayable = "the effort or thinking changed in a way that cannot follow an earlier change of effort"

    # Why a rebase was cheaper.
    cold_cache = "the cache has expired, so it costs nothing to start again from the client's own request"
    head_is_cached = "the new tools and system prompt are already cached, so using them is the cheaper way"
    head_is_shared = "other conversations made the same change, so the new tools and prompt are cached once for all"
    carrying_is_dearer = "keeping the old tools and prompt in this conversation would cost more than one miss"
