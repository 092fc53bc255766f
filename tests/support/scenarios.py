"""Generated conversations. A scenario is plain data, so the same one can run directly and through keepwarm."""

from dataclasses import dataclass, field

from tests.support.world import INLINE, Agent, Result, prose, text, tool

PROFILES = [
    ("anthropic", "claude-opus-5-6"),
    ("anthropic", "claude-opus-5"),
    ("anthropic", "claude-sonnet-5-5"),
    ("anthropic", "claude-sonnet-4-6"),
    ("bedrock", "claude-opus-5-6"),
    ("vertex", "claude-opus-4-8"),
    (None, "claude-opus-5-6"),
]
MARKERS = ["top", "top 1h", "tools system last", "tools system top", "tools system last two", "system", ""]
TOOL_STEPS = ["add", "add many", "remove", "return", "redefine", "reorder", "reorder keys", "defer", "load", "own add"]
TEXT_STEPS = ["midnight", "remember", "reword", "git"]
OTHER_CHANGES = ["effort", "switch model", "edit history", "compact", "pause", "fork and change"]
FLOW_STEPS = ["nothing", "chat", "short chat", "parallel", "retry", "fork", "rewind", "restart", "idle"]
STEPS = TOOL_STEPS + TEXT_STEPS + OTHER_CHANGES + FLOW_STEPS
BOUNDARY = "__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__"
STALE = "bound to a different conversation"


@dataclass
class Scenario:
    profile: tuple
    markers: str
    thinking: bool
    boundary: bool
    steps: list  # (step, a number to choose by)


@dataclass
class Record:
    step: str
    result: Result
    parent: "Record | None"
    wanted: dict  # the tools that the agent means to offer, by name
    effort: str | None
    taken_back: list  # rules that were removed or reworded
    paused: bool
    history_kept: bool


@dataclass
class Actor:
    """Plays a scenario, keeping its own account of what it wants."""

    agent: Agent
    scenario: Scenario
    canary: str = ""
    day: int = 1
    git: int = 0
    rules: list = field(default_factory=lambda: [f"Rule {n}: {prose(n, 200)}." for n in range(8)])
    memory: list = field(default_factory=lambda: ["- likes tea"])
    removed: list = field(default_factory=list)
    taken_back: list = field(default_factory=list)
    loaded: set = field(default_factory=set)
    own: dict = field(default_factory=dict)
    made: int = 0
    last: Record | None = None
    history_kept: bool = True

    def copy(self):
        fields = {k: v.copy() if isinstance(v, list | set | dict) else v for k, v in vars(self).items()}
        return Actor(**fields | {"agent": self.agent.fork()})

    def new_tool(self, **extra):
        self.made += 1
        return tool(f"new{self.made}{self.canary}", **extra)

    def change(self, step, n):
        agent, tools = self.agent, self.agent.tools
        platform = self.scenario.profile[0]
        at = n % len(tools)
        if step == "add":
            tools.insert(at, self.new_tool())
        elif step == "add many":
            tools += [self.new_tool(words=5) for _ in range(25)]
        elif step == "remove" and tools[at]["name"] != "t0":
            if tools[at]["name"] not in self.loaded or self.takes_system_messages():
                self.removed.append(tools.pop(at))
        elif step == "return" and self.removed:
            tools.append(self.removed.pop(n % len(self.removed)))
        elif step == "redefine":
            tools[at] = tools[at] | {"description": tools[at]["description"] + f" more{self.canary}"}
        elif step == "reorder":
            agent.tools = tools[at:] + tools[:at][::-1]
        elif step == "reorder keys":
            schema = tools[at]["input_schema"]
            tools[at] = tools[at] | {"input_schema": dict(reversed(schema.items()))}
        elif step == "defer":
            tools.insert(at, self.new_tool(defer_loading=True))
        elif step == "own add" and platform == "anthropic" and self.takes_system_messages() and self.after_user():
            added = self.new_tool()
            self.own[added["name"]], agent.betas = added, [*dict.fromkeys([*agent.betas, INLINE])]
            block = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": added}}
            agent.messages.append({"role": "system", "content": [block]})
        elif step == "midnight":
            self.day += 1
        elif step == "remember":
            self.memory.append(f"- fact {len(self.memory)}{self.canary}")
        elif step == "reword":
            self.taken_back.append(self.rules[n % 8])
            self.rules[n % 8] = f"Rule {n % 8}, take {len(self.taken_back)}: {prose(n + 99, 200)}."
        elif step == "git":
            self.git += self.scenario.boundary
        elif step == "effort" and self.takes_system_messages():
            agent.fields["output_config"] = {"effort": ["low", "medium", "high"][n % 3]}
        elif step == "switch model" and not self.own and not self.loaded and not self.compacted():
            agent.fields["model"] = PROFILES[n % len(PROFILES)][1]
        elif step == "edit history" and not self.compacted():
            agent.messages[0] = {"role": "user", "content": f"hi again {n}"}
            self.history_kept = False
        elif step == "restart":
            agent.world.restart()
        elif step == "idle":
            agent.world.advance([200, 400, 4000][n % 3])

    def takes_system_messages(self):
        return self.scenario.profile[0] is not None and "4-6" not in self.agent.fields["model"]

    def after_user(self):
        return self.agent.messages[-1]["role"] == "user"

    def compacted(self):
        return "compact-2026-09-04" in self.agent.betas

    def send(self, step, records, *reply, **options):
        agent = self.agent
        dynamic = f"\n{BOUNDARY}\n# Git\ncommit {self.git}{self.canary}" if self.scenario.boundary else ""
        rules, memory = "\n\n".join(self.rules), "\n".join(self.memory)
        agent.system = f"{rules}\n\nToday is 2026-03-{self.day:02}.\n\n# Memory\n{memory}{dynamic}"
        for _ in range(2):
            result = agent.send(*reply, **options)
            wanted = {t["name"]: t for t in agent.tools if not t.get("defer_loading") or t["name"] in self.loaded}
            effort = agent.fields.get("output_config", {}).get("effort")
            paused = agent.messages[-1]["role"] == "assistant"
            facts = wanted | self.own, effort, [*self.taken_back], paused, self.history_kept
            records.append(Record(step, result, self.last, *facts))
            if STALE not in str(result.reply.get("error")):
                break
            agent.drop_thinking()
            self.history_kept = False
        return records[-1]

    def turn(self, step, n, records):
        agent, answer, options = self.agent, {}, {}
        deferred = [t["name"] for t in agent.tools if t.get("defer_loading") and t["name"] not in self.loaded]
        reply = {
            "chat": [text(f"{prose(agent.turns, 60)} {self.canary}")],
            "short chat": [text("Done.")],
            "parallel": [{"type": "tool_use", "name": "t0", "input": {}} for _ in range(22)],
        }.get(step, [])
        if step == "pause":
            options = {"stop_reason": "pause_turn"}
            reply = [{"type": "server_tool_use", "name": "web_search", "input": {"query": "x"}}]
        if agent.messages[-1]["role"] == "assistant":
            call = agent.messages[-1]["content"][-1]["id"]
            reply = [
                {"type": "web_search_tool_result", "tool_use_id": call, "content": []},
                *(reply or [text("Found.")]),
            ]
        elif step == "compact" and self.scenario.profile[0] == "anthropic" and self.takes_system_messages():
            return self.compact(records)
        if step == "retry":
            self.send(step, records, *reply)
        record = self.send(step, records, *reply, **options)
        if record.result.status != 200:
            return None
        if step == "load" and deferred and record.result.reply["stop_reason"] == "tool_use":
            self.loaded.add(name := deferred[n % len(deferred)])
            answer = {"content": [{"type": "tool_reference", "tool_name": name}]}
        agent.take(record.result, **answer)
        self.last, self.history_kept = record, True
        return record

    def compact(self, records):
        agent = self.agent
        if self.loaded or self.own:
            return self.turn("nothing", 0, records)
        agent.betas = [*dict.fromkeys([*agent.betas, "compact-2026-09-04"])]
        agent.fields["compaction"] = {"type": "summarize"}
        record = self.send("compact", records, text(f"Summary {self.canary}"))
        del agent.fields["compaction"]
        if record.result.status != 200:
            return None
        agent.messages = [
            {"role": "assistant", "content": record.result.reply["content"]},
            {"role": "user", "content": "on"},
        ]
        self.last, self.history_kept = record, False
        return record


def playing(world, scenario, records, canary="", **agent_options):
    """Plays one step at a time, so that several conversations can be interleaved."""
    agent = Agent(
        world, model=scenario.profile[1], markers=scenario.markers, thinking=scenario.thinking, **agent_options
    )
    agent.tools.append(tool(f"own{canary}"))
    actor, checkpoints = Actor(agent, scenario, canary), []
    for step, n in [("nothing", 0), *scenario.steps]:
        checkpoints.append(actor.copy())
        if step == "rewind":
            actor = checkpoints[n % len(checkpoints)].copy()
        elif step.startswith("fork"):
            branch = actor.copy()
            branch.change(TOOL_STEPS[n % 6] if step == "fork and change" else "nothing", n)
            branch.turn(step, n, records)
        actor.change(step, n)
        if actor.turn(step, n, records) is None:
            return
        world.advance(5)
        yield


def play(world, scenario):
    records = []
    for _ in playing(world, scenario, records):
        pass
    return records
