"""What the applications are built from: filler with line breaks, recorded data, and sessions that share a clock."""

import gzip
import heapq
import json
import random
from functools import cache, lru_cache
from pathlib import Path

DATA = Path(__file__).parents[3] / "shared" / "data" / "applications"
_VOCABULARY = (
    "the a of to and in is for with that each when from not use file user page order value return check list result "
    "before after should never always answer change request function number record section example, first, done."
)


class DataAbsent(Exception):
    """A workload needs recorded data that is not there."""


@cache
def recorded(name):
    path = DATA / f"{name}.json.gz"
    if not path.is_file():
        raise DataAbsent(f"the recorded data is absent ({path})")
    return json.loads(gzip.decompress(path.read_bytes()))


@cache
def _lines():
    rng, words = random.Random(0), _VOCABULARY.split()
    sentences = (" ".join(rng.choices(words, k=rng.randint(4, 22))) for _ in range(5000))
    return [sentence.capitalize() + rng.choice([".\n", ".\n", ".\n", ".\n\n"]) for sentence in sentences]


@lru_cache(4096)
def filler(seed, characters):
    """Text in lines of about 70 characters. A longer text with the same seed begins with the shorter one."""
    characters = max(8, int(characters))
    lines = random.Random(str(seed)).choices(_lines(), k=characters // 40 + 4)
    return "".join(lines)[:characters].rstrip()


def tool_of(name, characters, seed=None):
    schema = {"type": "object", "properties": {"argument": {"type": "string"}}}
    return {"name": name, "description": filler(seed or name, characters), "input_schema": schema}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def call(name, argument):
    return {"type": "tool_use", "name": name, "input": {"argument": argument}}


def results(reply, content):
    """One result for each call in a reply."""
    calls = [block["id"] for block in reply["content"] if block["type"] == "tool_use"]
    return [{"type": "tool_result", "tool_use_id": id, "content": content} for id in calls]


def pause(rng):
    """The seconds that a real person took between two turns."""
    return rng.choice(recorded("pauses"))


def size(rng, median):
    """Most are near the median, and a few are several times as large."""
    return round(median * rng.lognormvariate(0, 0.7))


def play(site, sessions):
    """Each session is its start, and a generator that sends requests and yields the seconds between them."""
    due = [(start, number, session) for number, (start, session) in enumerate(sessions)]
    heapq.heapify(due)
    now = due[0][0]
    while due:
        at, number, session = heapq.heappop(due)
        site.wait(at - now)
        now = at
        if (seconds := next(session, None)) is not None:
            heapq.heappush(due, (at + seconds, number, session))


def arrivals(rng, count, mean_seconds):
    """The starts of sessions that come at random."""
    at = 0.0
    for _ in range(count):
        yield at
        at += rng.expovariate(1 / mean_seconds)
