"""Clients that keep a whole history, and send an edited view of it."""

import json

from tests.support.world import MARK, Agent, blocks, prose, text

IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo" * 400}}


def turn_starts(messages):
    def is_input(message):
        return message["role"] == "user" and all(block["type"] != "tool_result" for block in blocks(message))

    return [index for index, message in enumerate(messages) if is_input(message)]


def window(turns, pinned=0, step=1):
    """The last `turns` turns, behind the first `pinned`. It moves `step` turns at a time."""

    def view(messages):
        starts = turn_starts(messages)
        dropped = max(0, len(starts) - pinned - turns) // step * step
        return messages[: starts[pinned]] + messages[starts[pinned + dropped] :] if dropped else messages

    return view


def results_but_the_last(count, edit, step=1):
    """`edit` makes the new content of each older tool result from its old."""

    def view(messages):
        places = [i for i, m in enumerate(messages) if any(b["type"] == "tool_result" for b in blocks(m))]
        old = set(places[: max(0, len(places) - count) // step * step])
        return [
            m | {"content": [b | {"content": edit(b["content"])} if "tool_use_id" in b else b for b in blocks(m)]}
            if i in old
            else m
            for i, m in enumerate(messages)
        ]

    return view


def reminder(messages):
    """It leads the newest user input, and is gone at the next."""
    at = turn_starts(messages)[-1]
    note = text(f"<reminder>{prose('reminder', 60)}</reminder>")
    return [*messages[:at], messages[at] | {"content": [note, *blocks(messages[at])]}, *messages[at + 1 :]]


def from_a_database(messages):
    """The turns before this one were saved and loaded, which sorted their keys."""
    at = turn_starts(messages)[-1]
    return json.loads(json.dumps(messages[:at], sort_keys=True)) + messages[at:]


def _marked(messages, places):
    def mark(message):
        *front, last = blocks(message)
        return message | {"content": [*front, last | {"cache_control": MARK}]}

    return [mark(message) if index in places else message for index, message in enumerate(messages)]


def _user_messages(messages):
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def frozen_markers(count):
    return lambda messages: _marked(messages, _user_messages(messages)[:count])


def piling_markers(step):
    """Every `step`th user message is marked, and stays so."""
    return lambda messages: _marked(messages, _user_messages(messages)[::step])


def screenshots(count, step):
    """Each result is an image, of which only the last few are kept."""
    shot, pruned = results_but_the_last(0, lambda _: [IMAGE]), results_but_the_last(count, lambda _: "[image]", step)
    return lambda messages: pruned(shot(messages))


def blanked(count, step):
    return results_but_the_last(count, lambda _: "[cleared]", step)


def truncated(count, step):
    return results_but_the_last(count, lambda content: f"{content[:40]}... [truncated]", step)


def summarised(count, step):
    return results_but_the_last(count, lambda content: f"In short: {content[-20:]}", step)


# A fleet names each of its edits, with the numbers that place it and give its rhythm.
VIEWS = {view.__name__: view for view in (window, screenshots, blanked, truncated, summarised, frozen_markers)}
VIEWS |= {"piling_markers": piling_markers, "reminder": lambda: reminder, "database": lambda: from_a_database}


class Editor(Agent):
    def __init__(self, world, *views, user="ann", thinking=False, **options):
        super().__init__(world, thinking=thinking, **options)
        self.views, self.result_words, self.results = list(views), 300, []
        self.headers = {"keepwarm-user": user} if user else {}

    def request(self):
        whole = self.messages
        for view in self.views:
            self.messages = view(self.messages)
        try:
            return super().request()
        finally:
            self.messages = whole

    def chat(self, turns, calls=1, content=None, pause=10):
        """Each turn is `calls` tool calls and then an answer."""
        for _ in range(turns):
            for _ in range(calls):
                query = {"y": self.turns, "x": {"to": [{"zip": "1", "city": "Oslo"}], "from": 1.50}}
                self.results.append(self.turn({"type": "tool_use", "name": "t0", "input": query}, content=content))
            say = f"Question {self.turns}: {prose(self.turns, 60)}"
            self.results.append(self.turn(text(f"Answer {self.turns}: {prose(-self.turns, 120)}"), say=say))
            self.world.advance(pause)
        return self.results[-1]
