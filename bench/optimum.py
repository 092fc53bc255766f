"""The offline optimum: what a workload's prompts would cost if the future were known.

The prompts form a tree of prefixes. Each stretch of the tree knows all its uses, and at each is sent plain, written
for five minutes or an hour, or read, whichever suits it. It may split system and user text at line breaks, and has no
limit on markers. It neither refreshes, respells nor carries changes, so keepwarm can beat it where those pay.

The emulator measures each stretch, so nothing here estimates tokens.
"""

import math
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_digest

from bench.metering import without_markers
from keepwarm.emulator import Reply
from tests.support.world import MARK

FIVE_MINUTES, HOUR = 300, 3600


class Cut(NamedTuple):
    """A place where a marker could go."""

    part: str | int  # "tools", "system", or the index of a message
    block: int
    characters: int | None  # of a text block, if the cut is inside it


def cheapest(times, prices):
    """The least that a million tokens can cost if they are sent at these times, which are in order."""
    # Each is the least spent so far by a plan that ends with no entry, a five-minute one, or one of an hour.
    plain, short, long = 0.0, math.inf, math.inf
    for before, now in pairwise([-math.inf, *times]):
        least = min(plain, short, long)
        read_short = short + prices.cache_read if now - before < FIVE_MINUTES else math.inf
        read_long = long + prices.cache_read if now - before < HOUR else math.inf
        plain = least + prices.input
        short = min(read_short, least + prices.cache_write_5m)
        long = min(read_long, least + prices.cache_write_1h)
    return min(plain, short, long)


def optimum(site):
    """The dollars for the prompts that went direct through a `MeteredSite`."""
    site.emulator.responder = lambda _: Reply.text("Measured.")
    requests = sorted(site.sent, key=lambda sent: sent.at)
    bodies = [without_markers(msgspec.json.decode(sent.raw)) for sent in requests]
    paths = [list(_prefixes(body)) for body in bodies]
    uses = defaultdict(list)
    for sent, path in zip(requests, paths, strict=True):
        for key, _ in path:
            uses[key].append(sent.at)

    # A stretch ends wherever some request leaves the path that others go on along.
    ends = {
        key
        for path in paths
        for (key, _), (following, _) in pairwise([*path, (None, None)])
        if len(uses[key]) > max(1, len(uses.get(following, ())))
    }
    sizes, total = {}, 0.0
    for sent, body, path in zip(requests, bodies, paths, strict=True):
        covered = 0
        for key, cut in path:
            if key not in ends:
                continue
            if key not in sizes:
                sizes[key] = _cacheable_tokens(site, body, sent.betas, cut)
                total += (sizes[key] - covered) * cheapest(uses[key], site.prices)
            covered = sizes[key]
        total += (sent.tokens - covered) * site.prices.input
    return total / 1e6


def _prefixes(body):
    """The key of each prefix that could be cached, with the cut at which it ends."""
    key = _chain(b"", [body.get(name) for name in ("model", "thinking", "output_config")])
    for part, role, content in _parts(body):
        if part == 0:
            # These two are outside the blocks, and a change in either loses the cached messages.
            has_images = b'"type":"image"' in msgspec.json.encode(body["messages"])
            key = _chain(key, [body.get("tool_choice"), has_images])
        for index, block in enumerate(content):
            if block.get("type") != "text" or role == "assistant":
                spelling = msgspec.json.encode(block.get("input") or block.get("input_schema"))
                key = _chain(key + spelling, [role, block])
                if block.get("type") != "thinking":
                    yield key, Cut(part, index, None)
                continue
            characters = 0
            for line in block["text"].splitlines(keepends=True):
                key = xxh3_128_digest(key + f"{role}:{line}".encode())
                characters += len(line)
                if not line.isspace():
                    yield key, Cut(part, index, characters if characters < len(block["text"]) else None)


def _parts(body):
    for name in ("tools", "system"):
        yield name, name, body.get(name, [])
    for index, message in enumerate(body["messages"]):
        yield index, message["role"], message["content"]


def _chain(key, value):
    return xxh3_128_digest(key + msgspec.json.encode(value, order="sorted"))


def _cacheable_tokens(site, body, betas, cut):
    """What the emulator caches with one marker at the cut: nothing, if the prefix is below the model's minimum."""
    is_in_head = isinstance(cut.part, str)
    messages = [*body["messages"]]
    content = [*(body[cut.part] if is_in_head else messages[cut.part]["content"])]
    block = content[cut.block] = content[cut.block] | {"cache_control": MARK}
    if cut.characters:
        # Later thinking is signed over the whole text, so the messages after the cut are left out.
        block["text"] = block["text"][: cut.characters]
        messages = messages[: 1 if is_in_head else cut.part + 1]
    if not is_in_head:
        messages[cut.part] = messages[cut.part] | {"content": content}
    probe = body | {"messages": messages} | ({cut.part: content} if is_in_head else {})
    response = site.emulator.handle("POST", "/v1/messages", site.headers(betas), msgspec.json.encode(probe))
    assert response.status == 200, response.body
    return site.emulator.requests.pop().usage.cached
