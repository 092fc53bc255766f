"""Generated fleets: several end users of one application, interleaved in time.

A fleet is plain data, and its `repr` is Python. The same one can be played directly and through keepwarm.
"""

import random
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from tests.support import scenarios
from tests.support.editors import VIEWS, Editor
from tests.support.prompts import BARE_CLOCKS, LABELLED_CLOCKS, LAYOUTS, VOLATILE, Prompt
from tests.support.scenarios import Actor, User
from tests.support.world import OPUS, World

PROFILES = [
    *[("anthropic", OPUS)] * 4,
    ("anthropic", "claude-opus-5"),
    ("anthropic", "claude-sonnet-5-5"),
    ("anthropic", "claude-sonnet-4-6"),
    ("bedrock", OPUS),
    ("vertex", "claude-opus-4-8"),
    (None, OPUS),
]
MARKERS = ["top", "top 1h", "tools system last", "tools system top", "tools system last two", "system", ""]
EVERYWHERE = ("tool name", "tool enum", "system", "declared", "birth date")
# With a canary everywhere, any one guard stops a leak. With one in a single place, each guard stands alone.
PERSONAL = [EVERYWHERE, ("tool enum", "declared"), ("declared",), *((place,) for place in EVERYWHERE)]
# The steps that a fleet draws from. A narrow choice reaches the cases that need several steps of one kind.
THEMES = {
    "anything": scenarios.STEPS,
    "tools": [*scenarios.TOOL_STEPS, *scenarios.FLOW_STEPS, "effort", "pause", "compact", "switch model"],
    "text": [*scenarios.TEXT_STEPS, *scenarios.TEXT_STEPS, *scenarios.FLOW_STEPS, "pause", "compact", "switch model"],
    "sharing": [*scenarios.SHARING_STEPS, *["borrow", "sign in or out"] * 3, "commit", "remove", "append", "restart"],
    "lost stores": ["lose store", "lose store", "nothing", "chat", "add", "remove", "next day", "commit", "reword"],
    "no change": scenarios.FLOW_STEPS,
}
EDITED = "edited histories"
HANDED_ON, ONE_NAME = "handed on", "one name"
# Who the users are, and their steps. Under one name each "user" is a case of its own, like a clinic's patients.
_ONE_IDENTITY = {
    HANDED_ON: ("", ["hand over"] * 4 + ["nothing", "chat", "chat", "sign in or out", "remember", "add", "restart"]),
    ONE_NAME: ("header", ["stock turn"] * 3 + ["short chat", "short chat", "chat", "commit", "start over", "idle"]),
}
_EDITED_STEPS = [*["ask", "ask", "ask", "nothing", "nothing", "retrieve"] * 3, "flush", "retry", "rewind", "restart"]
_EDITED_STEPS += ["idle", "parallel", "fork", "add", "remove", "borrow"]
_SECONDS_TO_MIDNIGHT = 16 * 3600  # in UTC, when a world begins


@dataclass(frozen=True)
class Fleet:
    events: tuple  # each is (user, step, a number to choose by, the seconds that pass before it)
    users: tuple = (User(0),)
    platform: str | None = "anthropic"
    model: str = OPUS
    markers: str = "top"
    thinking: bool = False
    chatty: bool = False
    result_words: int = 30
    personal: tuple = EVERYWHERE
    layout: str = "list"
    clock: str = ""
    clock_place: str = "bottom"
    zone_hours: float = 0
    boundary: bool = False
    volatile: bool = False
    supersede: bool = False
    edits: tuple = ()  # each is the name of a view in editors.py, and its numbers
    patient: bool = False
    strips: bool = False


def generate(seed, theme=None):
    if theme == EDITED:
        return _edited(seed)
    if theme in _ONE_IDENTITY:
        return _of_one_identity(seed, theme)
    choose = random.Random(f"{theme} {seed}")
    theme = theme or choose.choice(list(THEMES))
    users = _users(choose, choose.randint(2, 4) if theme in ("anything", "sharing") else choose.randint(1, 2))
    events = [(user.number, "nothing", choose.randrange(24), 1) for user in users]
    for _ in range(choose.randint(8, 18)):
        step, wait = choose.choice(THEMES[theme]), choose.choice([0, 2, 5, 20, 61])
        events.append((choose.randrange(len(users)), step, choose.randrange(24), wait))
    platform, model = choose.choice(PROFILES)
    return Fleet(
        tuple(events),
        users,
        platform,
        model,
        markers=choose.choice(MARKERS),
        thinking=choose.random() < 0.5,
        chatty=choose.random() < 0.4,
        result_words=choose.choice([30, 400]),
        personal=choose.choice(PERSONAL),
        layout=choose.choice(list(LAYOUTS)),
        clock="" if theme == "no change" else choose.choice(["", "", "", *LABELLED_CLOCKS, *BARE_CLOCKS]),
        clock_place=choose.choice(["top", "bottom", "dynamic", "beside"]),
        zone_hours=choose.choice([0, -8, 5.5]),
        boundary=choose.random() < 0.5,
        volatile=choose.random() < 0.4,
        supersede=choose.random() < 0.15,
    )


def _of_one_identity(seed, theme):
    """Conversations whose requests say nothing of whose they are."""
    choose, (naming, steps) = random.Random(f"{theme} {seed}"), _ONE_IDENTITY[theme]
    users = tuple(User(number, naming, "person-0") for number in range(choose.randint(2, 3)))
    events = [(user.number, "nothing", choose.randrange(24), 1) for user in users]
    events += [(choose.randrange(len(users)), choose.choice(steps), choose.randrange(24), 5) for _ in range(12)]
    # A tool that only one conversation has ever had cannot be told from one that an agent has finished with.
    places = [each for each in PERSONAL if naming or "tool name" not in each]
    return replace(
        generate(seed, "no change"),
        events=tuple(events),
        users=users,
        personal=choose.choice(places),
        chatty=bool(naming),
    )


def _edited(seed):
    """Longer conversations of a client that edits its history, or its markers, in one to three ways."""
    choose = random.Random(f"{EDITED} {seed}")
    users = _users(choose, choose.randint(1, 2))
    count, rhythm = choose.randint(1, 4), choose.choice([1, 1, 2, 3])
    kinds = [
        ("window", choose.randint(1, 5), choose.choice([0, 0, 1]), choose.choice([1, 1, 2, 4])),
        (choose.choice(["screenshots", "blanked", "truncated", "summarised"]), count, rhythm),
        ("reminder",),
        ("database",),
        choose.choice([("frozen_markers", count), ("piling_markers", rhythm)]),
    ]
    edits = tuple(
        kinds[index] for index in sorted(set(choose.choices(range(5), [3, 3, 1, 1, 1], k=choose.randint(1, 3))))
    )
    steps = _EDITED_STEPS + ["retrieve"] * choose.choice([0, 0, 40])
    events = [
        (choose.randrange(len(users)), choose.choice(steps), choose.randrange(24), choose.choice([2, 5, 20]))
        for _ in range(choose.randint(14, 22))
    ]
    marks_its_messages = edits[-1][0].endswith("markers")
    return replace(
        generate(seed, "no change"),
        events=tuple(events),
        users=users,
        markers="" if marks_its_messages else choose.choice(MARKERS),
        result_words=choose.choice([60, 400]),
        edits=edits,
        patient=choose.random() < 0.5,
        strips=choose.random() < 0.5,
    )


def _users(choose, count):
    """The fourth user is another tenant's, and has the same name as the first."""
    usual, users = choose.choice(["", "", "", "metadata", "header", "both", None]), []
    for number in range(count):
        naming = choose.choice(["", "metadata", "header"]) if usual is None else usual
        key = "sk-secret-b" if number == 3 else "sk-secret-a"
        users.append(User(number, naming, f"person-{number % 3}", key, signed_in=choose.random() < 0.75))
    return tuple(users)


@dataclass
class Run:
    fleet: Fleet
    world: World
    records: list

    answered = property(lambda self: [record.event for record in self.records if record.ok])


@contextmanager
def played(fleet, via="engine"):
    """The world stays open, so that its store can be looked at."""
    settings = {"volatile": VOLATILE * fleet.volatile, "instructions": "supersede" if fleet.supersede else "safe"}
    settings |= {
        "history": "patient" if fleet.patient else "exact",
        "stale_thinking": "strip" if fleet.strips else "error",
    }
    with tempfile.TemporaryDirectory() as folder, World(Path(folder), via, fleet.platform, **settings) as world:
        stage = _Stage(world, fleet)
        for event, (number, step, n, wait) in enumerate(fleet.events):
            world.advance(wait)
            stage.play(event, number, step, n)
        yield Run(fleet, world, stage.records)


def use_store(world, path):
    world.settings.state = path
    world.restart()


class _Stage:
    def __init__(self, world, fleet):
        self.world, self.fleet, self.records = world, fleet, []
        # Midnight comes a minute into the run, in the application's time zone.
        world.advance(_SECONDS_TO_MIDNIGHT - fleet.zone_hours * 3600 - 60)
        self.actors = {user.number: self._actor(user) for user in fleet.users}
        self.checkpoints = {user.number: [] for user in fleet.users}

    def _actor(self, user):
        fleet = self.fleet
        views = [VIEWS[name](*numbers) for name, *numbers in fleet.edits]
        agent = Editor(
            self.world, *views, tools=0, system="", model=fleet.model, markers=fleet.markers, thinking=fleet.thinking
        )
        agent.result_words = fleet.result_words
        prompt = Prompt(fleet.layout, fleet.clock, fleet.clock_place, fleet.boundary, fleet.volatile, fleet.zone_hours)
        return Actor(agent, user, prompt, fleet.platform, fleet.personal, fleet.chatty, user.signed_in)

    def play(self, event, number, step, n):
        actor, checkpoints = self.actors[number], self.checkpoints[number]
        checkpoints.append(actor.copy())
        match step:
            case "restart":
                self.world.restart()
            case "lose store":
                use_store(self.world, str(Path(self.world.settings.state).with_name(f"state{event}.db")))
            case "idle":
                self.world.advance([200, 400, 4000][n % 3])
            case "rewind":
                actor = checkpoints[n % len(checkpoints)].copy()
            case "borrow":
                actor = self._borrowed(actor, n)
            case "hand over":
                actor = self._handed_over(actor, n)
            case "fork" | "fork and change":
                branch = actor.copy()
                branch.change(scenarios.TOOL_STEPS[n % 6] if step == "fork and change" else "nothing", n)
                branch.turn(event, step, n, self.records)
        actor.change(step, n)
        self.actors[number] = actor if actor.turn(event, step, n, self.records) else self._actor(actor.user)

    def _handed_over(self, actor, n):
        """Another user's finished chat, whole and not yet continued, with this user's canary."""
        finished = [
            other
            for other in self.actors.values()
            if other.user != actor.user and other.last and other.last.result.reply["stop_reason"] == "end_turn"
        ]
        if not finished:
            return actor
        taken = finished[n % len(finished)].copy()
        taken.user, taken.signed_in = actor.user, actor.signed_in
        return taken

    def _borrowed(self, actor, n):
        """Another user's history and application state, with this user's name and canary."""
        others = [other for other in self.actors.values() if other.user != actor.user and other.last]
        if not others:
            return actor
        lender = others[n % len(others)]
        if lender.shows_a_strong_mark() and lender.user.key != actor.user.key:
            return actor  # Ids and signatures do not travel between tenants.
        if lender.shows_a_strong_mark() and lender.user.identity == actor.user.identity:
            # An unnamed conversation that nobody else has continued cannot be told from one that changed its tools,
            # so the borrower gets the history as it was before the lender's last turn.
            lender = self.checkpoints[lender.user.number][-1]
            if not (lender.last and any(r.parent is lender.last and r.user == lender.user for r in self.records)):
                return actor
            # Nor can a branch that withdraws nothing be told from the lender's own fork or retry.
            if not lender.signed_in and any(record.signed_in for record in lender.last.line()):
                return actor
        borrowed = lender.copy()
        borrowed.user = actor.user
        if n % 4 == 3 and borrowed.agent.messages[-1]["content"] == "continue":
            borrowed.agent.messages[-1] = {"role": "user", "content": "and for me?"}
        return borrowed
