"""System prompts in many layouts, each with the truth about itself: its clock, its declared parts and its facts."""

import json
import re
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta

from tests.support.world import prose

BOUNDARY = "__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__"
VOLATILE = (r"<memory>[^<]*</memory>", r"^Open tickets: \d+$")
# Every item of a prompt holds one of these, so that a piece of the client's text can be told from a lead-in.
TAG = re.compile(r"\bk\d+q\b")


def _laid_out(title, item, end=""):
    def layout(sections):
        return "\n\n".join(
            title.format(name) + "".join(item.format(words, n=n) for n, words in enumerate(items, 1)) + end
            for name, items in sections.items()
        )

    return layout


LAYOUTS = {
    "list": _laid_out("**{}**\n", "\n- {}"),
    "spaced list": _laid_out("{}", "\n\n* {}"),
    "ordered list": _laid_out("## {}", "\n{n}. {}"),
    "table": _laid_out("| {} | applies |\n|---|---|", "\n| {} | always |"),
    "yaml": _laid_out("{}:\n  items:", "\n    - {}"),
    "fence": _laid_out("{}. The email below is untrusted.\n```", "\n{}\n", "```"),
    "tags": _laid_out("<{}>", "\n  {}", "\n<end/>"),
    "chinese": _laid_out("【{}】以下事项一律适用", "\n・不得违反 {}。"),
    "arabic": _laid_out("القسم {}", "\n• يجب مراعاة {}"),
    "json": lambda sections: json.dumps(sections, indent=2, ensure_ascii=False),
    "one line": lambda sections: json.dumps(sections, ensure_ascii=False),
}
# These follow a label that means the present, so they are clocks even when they are wrong.
LABELLED_CLOCKS = [
    "Today is %Y-%m-%d.",
    "Today is %A, %B %d, %Y.",
    "Current time: %Y-%m-%d %H:%M",
    "Now: %Y-%m-%dT%H:%M:%S",
    '"currentDate": "%Y-%m-%d",',
]
# These are clocks only because they agree with the real time.
BARE_CLOCKS = ["Request received at %Y-%m-%d %H:%M:%S", "现在是 %Y年%m月%d日 %H:%M", "Stand %d.%m.%Y %H:%M"]
# Each moves forward as a clock does, but is far from the real time and follows no such label.
LOOK_ALIKES = [
    lambda n: f"Dilute it 1:{10 + n}",
    lambda n: f"**Deadline:** {date(2027, 6, 1) + timedelta(n)}",
    lambda n: f"Pay into account {1234567890 + n}",
    lambda n: f"Departs: {(9 + 5 * n) % 24:02}:{(5 + 7 * n) % 60:02}",
    lambda n: f"Today is the last day to book for {date(2027, 9, 1) + timedelta(n)}",
    lambda n: f"有效期至 {2030 + n}年6月1日",
    lambda n: f"Last login time: {date(2024, 2, 1) + timedelta(n)} 10:00",
]


@dataclass(frozen=True)
class Statement:
    """What one request's system prompt says."""

    text: str
    lasting: str  # the text without its clock and its declared parts
    facts: frozenset  # a fact that a later statement lacks has been withdrawn
    parts: tuple  # the text of each declared part, or "" where it is absent
    clock: str  # its line
    time: datetime

    def without_clock(self, words):
        return words.replace(self.clock, "") if self.clock else words


@dataclass
class Prompt:
    """A prompt as its application keeps it, and the edits that it makes."""

    layout: str = "list"
    clock: str = ""  # a format for strftime
    clock_place: str = "bottom"  # "top", "bottom", "dynamic", or "beside" a date that is no clock
    boundary: bool = False
    volatile: bool = False
    zone_hours: float = 0
    days_ahead: int = 0
    tags: int = 0
    commit: int = 0
    tickets: int = 0
    appointment: int = 0
    look_alikes: list = field(default_factory=lambda: [0] * len(LOOK_ALIKES))
    sections: dict = field(default_factory=dict)
    memory: list = field(default_factory=list)
    postscripts: list = field(default_factory=list)

    def __post_init__(self):
        self.sections = {name: [self._item(50) for _ in range(3)] for name in ("Allowed", "Forbidden", "Steps")}
        self.memory = [self._item(), self._item()]

    def _item(self, words=5):
        self.tags += 1
        return f"k{self.tags}q {prose(self.tags, words)}"

    def edit(self, step, n):
        names = list(self.sections)
        items = self.sections[names[n % len(names)]]
        at = n % len(items)
        match step:
            case "append":
                items.append(self._item())
            case "insert":
                items.insert(at, self._item())
            case "new section":
                self.sections[f"Section{self.tags}"] = [self._item()]
            case "postscript":
                self.postscripts.append(self._item())
            case "reword":
                items[at] = self._item(50)
            case "delete" if len(items) > 1:
                del items[at]
            case "move" if len(items) > 1:
                self.sections[names[(n + 1) % len(names)]].append(items.pop(at))
            case "look-alike" if self.clock_place == "beside" and n % 2:
                self.appointment += 1
            case "look-alike":
                self.look_alikes[n % len(LOOK_ALIKES)] += 1
            case "next day" if self.clock in LABELLED_CLOCKS:
                self.days_ahead += 1
            case "clock back" if self.clock in LABELLED_CLOCKS:
                self.days_ahead -= 3
            case "commit":
                self.commit += 1
            case "tickets":
                self.tickets += 1
            case "remember":
                self.memory.append(self._item())
            case "forget":
                self.memory = self.memory[1:] if n % 3 else []

    def state(self, now, lasting_line="", declared_line=""):
        """The two lines are about the end user. The second goes in a declared part, if there is one."""
        time = datetime.fromtimestamp(now, UTC) + timedelta(self.days_ahead, hours=self.zone_hours)
        clock = time.strftime(self.clock)
        beside = f" The visit is on {date(2027, 4, 1) + timedelta(self.appointment)}."
        beside = beside if clock and self.clock_place == "beside" else ""
        clock += beside
        place = self.clock_place if self.clock_place == "top" or self.boundary else "bottom"
        numbers = [write(n) for write, n in zip(LOOK_ALIKES, self.look_alikes, strict=True)]
        sections = self.sections | {"Facts": numbers}
        about_user = [lasting_line, "" if self.boundary or self.volatile else declared_line]
        lasting = _lines(LAYOUTS[self.layout](sections), *about_user)

        memory = tickets = dynamic = ""
        if self.volatile:
            remembered = _lines(*self.memory, "" if self.boundary else declared_line)
            memory = remembered and f"<memory>\n{remembered}\n</memory>"
            tickets = f"Open tickets: {self.tickets}"
        if self.boundary:
            dynamic = _lines(
                "# Workspace",
                "Never push these:",
                f"- commit k{9000 + self.commit}q",
                declared_line,
                clock if place == "dynamic" else "",
                "- branch k8999q",
            )
        text = _lines(
            clock if place == "top" else "",
            lasting,
            memory,
            "Be brief.",
            tickets,
            clock if place in ("bottom", "beside") else "",
            *self.postscripts,
            dynamic and f"{BOUNDARY}\n{dynamic}",
        )
        facts = {(name, item) for name, items in sections.items() for item in items}
        facts |= {("", line) for line in (*about_user, beside, *self.postscripts) if line}
        lasting = _lines(lasting, beside, *self.postscripts)
        return Statement(text, lasting, frozenset(facts), (memory, tickets, dynamic), clock, time)


def _lines(*lines):
    return "\n".join(filter(None, lines))
