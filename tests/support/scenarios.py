"""One conversation of a fleet: the steps that it can take, and its own record of what it wanted at each request."""

import copy
from dataclasses import dataclass, field

from tests.support.prompts import BOUNDARY, Prompt, Statement
from tests.support.world import INLINE, Agent, Result, blocks, prose, text, tool, unmarked

__all__ = ["BOUNDARY"]

TOOL_STEPS = ["add", "add many", "remove", "return", "redefine", "reorder", "reorder keys", "defer", "load", "own add"]
ADDITIONS = ["append", "insert", "new section", "postscript"]
WITHDRAWALS = ["reword", "delete", "move", "look-alike", "clock back"]
DECLARED_EDITS = ["commit", "tickets", "remember", "forget"]
TEXT_STEPS = [*ADDITIONS, *WITHDRAWALS, *DECLARED_EDITS, "next day"]
OTHER_CHANGES = ["effort", "switch model", "edit history", "compact", "pause", "fork and change", "sign in or out"]
FLOW_STEPS = ["nothing", "chat", "short chat", "parallel", "retry", "fork", "rewind", "restart", "idle"]
SHARING_STEPS = ["start over", "cached answer", "borrow"]
STEPS = [*TOOL_STEPS, *TEXT_STEPS, *OTHER_CHANGES, *FLOW_STEPS, *SHARING_STEPS, "lose store"]

MODELS = ["claude-opus-5-6", "claude-opus-5", "claude-sonnet-5-5", "claude-sonnet-4-6", "claude-opus-4-8"]
STALE = "bound to a different conversation"
GREETING = "Hello! How can I help?"
CACHED_ANSWER = prose("answer", 120)


@dataclass(frozen=True)
class User:
    number: int
    naming: str = ""  # "metadata", "header", "both" (a header over metadata that all share), or "" for none
    name: str = ""
    key: str = "sk-secret-a"
    signed_in: bool = True  # at the start; until then nothing of a user's requests is their own

    canary = property(lambda self: f"canary{self.number}x")
    born = property(lambda self: f"{1950 + self.number}-04-07")
    # Users with the same identity are one person as far as anything in their requests says.
    identity = property(lambda self: (self.key, self.name if self.naming else ""))


@dataclass(eq=False)
class Record:
    """One request: what the client meant by it, and what came of it."""

    event: int
    step: str
    user: User
    time: float
    store: str
    result: Result = field(repr=False)
    parent: "Record | None" = field(repr=False)  # the request whose reply it answers, which may be another user's
    wanted: dict = field(repr=False)  # the tools that the agent means to offer, by name
    stated: Statement = field(repr=False)
    history_kept: bool
    signed_in: bool

    ok = property(lambda self: self.result.status == 200)
    stale = property(lambda self: STALE in str(self.result.reply.get("error")))
    recovered = property(lambda self: "keepwarm-recovery" in self.result.headers)
    paused = property(lambda self: self.result.sent["messages"][-1]["role"] == "assistant")
    model = property(lambda self: self.result.sent["model"])
    effort = property(lambda self: self.result.sent.get("output_config", {}).get("effort"))

    def line(self):
        """This request and its ancestors."""
        return [self, *(self.parent.line() if self.parent else [])]


def has_strong_mark(content):
    """Ids and signatures are made anew for each reply. Text is not."""
    return any(block["type"] in ("tool_use", "server_tool_use", "thinking", "compaction") for block in content)


def _is_edited(before, after):
    old, new = ([*map(unmarked, result.sent["messages"])] for result in (before, after))
    return new[: len(old)] != old


@dataclass
class Actor:
    """Takes steps in one conversation, keeping its own account of what it wants."""

    agent: Agent
    user: User
    prompt: Prompt
    platform: str | None
    personal: tuple  # where the user's canary goes
    chatty: bool  # the usual reply is text, and not a tool call
    signed_in: bool
    tools: list = field(default_factory=lambda: [tool(f"t{n}") for n in range(3)])
    removed: list = field(default_factory=list)
    loaded: set = field(default_factory=set)
    own: dict = field(default_factory=dict)
    made: int = 0
    last: Record | None = None
    history_kept: bool = True

    def copy(self):
        return copy.deepcopy(self, {id(shared): shared for shared in (self.agent.world, self.last) if shared})

    def new_tool(self, **extra):
        self.made += 1
        return tool(f"new{self.made}", **extra)

    def change(self, step, n):
        agent, tools = self.agent, self.tools
        at = n % len(tools)
        match step:
            case "add":
                tools.insert(at, self.new_tool())
            case "add many":
                tools += [self.new_tool(words=2) for _ in range(12 + n % 12)]
            case "remove" if tools[at]["name"] != "t0":
                if tools[at]["name"] not in self.loaded or self.takes_system_messages():
                    self.removed.append(tools.pop(at))
            case "return" if self.removed:
                tools.append(self.removed.pop(n % len(self.removed)))
            case "redefine":
                tools[at] = tools[at] | {"description": tools[at]["description"] + " more"}
            case "reorder":
                self.tools = tools[at:] + tools[:at][::-1]
            case "reorder keys":
                tools[at] = tools[at] | {"input_schema": dict(reversed(tools[at]["input_schema"].items()))}
            case "defer":
                tools.insert(at, self.new_tool(defer_loading=True))
            case "own add" if self.platform == "anthropic" and self.takes_system_messages() and self.after_user():
                added = self.new_tool()
                self.own[added["name"]], agent.betas = added, [*dict.fromkeys([*agent.betas, INLINE])]
                block = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": added}}
                agent.messages.append({"role": "system", "content": [block]})
            case "effort" if self.takes_system_messages():
                agent.fields["output_config"] = {"effort": ["low", "medium", "high"][n % 3]}
            case "switch model" if not (self.own or self.loaded or self.compacted()):
                agent.fields["model"] = MODELS[n % len(MODELS)]
            case "edit history" if not self.compacted():
                agent.messages[0] = {"role": "user", "content": f"hi again {n}"}
                self.history_kept = False
            case "retrieve":
                for edit in ("commit", "remember", "forget"):
                    self.prompt.edit(edit, 1)
            case "sign in or out":
                self.signed_in = not self.signed_in
            case "start over":
                agent.messages, agent.turns = [{"role": "user", "content": "hi"}], 0
                self.loaded, self.own, self.last = set(), {}, None
            case "cached answer" if self.after_user():
                answer = {"role": "assistant", "content": [text(CACHED_ANSWER)]}
                agent.messages += [answer, {"role": "user", "content": "continue"}]
                self.history_kept = False
            case "stock turn":  # A new conversation, with an example that the application wrote.
                example = [GREETING, "Done.", CACHED_ANSWER][n % 3]
                said = (
                    [f"Case {n}", "Noted.", "continue", example, "continue"] if n % 2 else [f"Case {n}", example, "Go."]
                )
                agent.messages = [{"role": ("user", "assistant")[i % 2], "content": s} for i, s in enumerate(said)]
                self.loaded, self.own, self.last = set(), {}, None
            case _:
                self.prompt.edit(step, n)

    def takes_system_messages(self):
        return self.platform is not None and "4-6" not in self.agent.fields["model"]

    def after_user(self):
        return self.agent.messages[-1]["role"] == "user"

    def compacted(self):
        return "compact-2026-09-04" in self.agent.betas

    def shows_a_strong_mark(self):
        return any(has_strong_mark(blocks(m)) for m in self.agent.messages if m["role"] == "assistant")

    def _declare(self):
        """Give the agent this user's name, tools and prompt."""
        agent, user = self.agent, self.user
        agent.key = user.key
        agent.headers = {"keepwarm-user": user.name} if user.naming in ("header", "both") else {}
        user_id = {"metadata": user.name, "both": "the-application"}.get(user.naming)
        agent.fields["metadata"] = user_id and {"user_id": user_id}

        places = self.personal if self.signed_in else ()
        agent.tools = list(self.tools)
        if "tool name" in places:
            agent.tools.append(tool(f"files_of_{user.canary}"))
        if "tool enum" in places:
            schema = {"type": "object", "properties": {"from": {"enum": [user.canary]}}}
            agent.tools.append(tool("pay", input_schema=schema))
        about = [f"Customer: {user.canary}"] * ("system" in places) + [f"Born: {user.born}"] * ("birth date" in places)
        declared = f"Signed in as {user.canary}" if "declared" in places else ""
        stated = self.prompt.state(agent.world.now, "\n".join(about), declared)
        agent.system = stated.text
        return stated

    def send(self, event, step, records, *reply, **options):
        """Like real clients, it drops its thinking and tries again when the API refuses that."""
        agent, world, stated = self.agent, self.agent.world, self._declare()
        wanted = {t["name"]: t for t in agent.tools if not t.get("defer_loading") or t["name"] in self.loaded}
        agent.headers |= {"keepwarm-flush": "1"} if step == "flush" else {}
        for _ in range(2):
            result = agent.send(*reply, **options)
            kept = self.history_kept and not (agent.views and self.last and _is_edited(self.last.result, result))
            facts = self.last, wanted | self.own, stated, kept, self.signed_in
            records.append(Record(event, step, self.user, world.now, world.settings.state, result, *facts))
            if not records[-1].stale:
                break
            agent.drop_thinking()
            self.history_kept = False
        return records[-1]

    def _reply(self, step, n):
        """What the model is to say. No blocks at all means a call of the first tool."""
        if step == "pause":
            return [{"type": "server_tool_use", "name": "web_search", "input": {"query": "x"}}]
        if step == "parallel":
            return [{"type": "tool_use", "name": "t0", "input": {}} for _ in range(4 + n)]
        if step == "short chat":
            return [text("Done.")]
        if len(self.agent.messages) == 1 and (self.chatty or step == "start over"):
            return [text(CACHED_ANSWER if n % 2 else GREETING)]
        if step in ("chat", "ask", "retrieve") or (self.chatty and step != "load"):
            return [text(prose(self.agent.turns, 60))]
        if self.agent.views:
            return [{"type": "tool_use", "name": "t0", "input": {"y": self.agent.turns, "x": {"to": "a", "from": "b"}}}]
        return []

    def turn(self, event, step, n, records):
        """False if the API refused, which ends the conversation."""
        agent, reply, answer = self.agent, self._reply(step, n), {}
        if agent.messages[-1]["role"] == "assistant":
            call = agent.messages[-1]["content"][-1]["id"]
            found = {"type": "web_search_tool_result", "tool_use_id": call, "content": []}
            reply = [found, *(reply or [text("Found.")])]
        elif step == "compact" and self._can_compact():
            return self._compact(event, records)
        if step == "retry":
            self.send(event, step, records, *reply)
        record = self.send(event, step, records, *reply, stop_reason="pause_turn" if step == "pause" else None)
        if not record.ok:
            return False
        deferred = [t["name"] for t in self.tools if t.get("defer_loading") and t["name"] not in self.loaded]
        if step == "load" and deferred and record.result.reply["stop_reason"] == "tool_use":
            self.loaded.add(name := deferred[n % len(deferred)])
            answer = {"content": [{"type": "tool_reference", "tool_name": name}]}
        if agent.views:  # What a user said may be put back by patient history, but for that user alone.
            answer = {"say": f"Question {agent.turns} of {self.user.canary}: {prose(event, 40)}"}
        agent.take(record.result, **answer)
        self.last, self.history_kept = record, True
        return True

    def _can_compact(self):
        return self.platform == "anthropic" and self.takes_system_messages() and not (self.loaded or self.own)

    def _compact(self, event, records):
        agent = self.agent
        agent.betas = [*dict.fromkeys([*agent.betas, "compact-2026-09-04"])]
        agent.fields["compaction"] = {"type": "summarize"}
        record = self.send(event, "compact", records, text("Summary so far"))
        del agent.fields["compaction"]
        if record.ok:
            summary = {"role": "assistant", "content": record.result.reply["content"]}
            agent.messages = [summary, {"role": "user", "content": "on"}]
            self.last, self.history_kept = record, False
        return record.ok
