"""What the cache minds in a message though the meaning does not: the order of keys, and a stated default.

A spelling is a list of numbers. It gives each key's rank among its sorted siblings, so it holds no text.
"""

from collections.abc import Iterator
from typing import Any

from msgspec import Raw, msgpack
from xxhash import xxh3_64_digest

from keepwarm.api.codec import Json, decode, encode, fields_of, items_of

CALLS = ("tool_use", "server_tool_use", "mcp_tool_use")
_OBJECT, _ARRAY = b"{["


def spelling_of(content: list[dict[str, Any]]) -> bytes:
    """Empty if these decoded blocks can be spelled in only one way."""
    numbers: list[int] = []
    for block in content:
        if (kind := block["type"]) in CALLS:
            _rank_keys(block.get("input"), numbers)
        elif kind == "tool_result" and not block.get("is_error"):
            numbers.append(int(block.get("is_error") is False))
        elif kind == "tool_addition":
            _rank_keys((block["tool"].get("definition") or {}).get("input_schema"), numbers)
    return msgpack.encode(numbers) if numbers else b""


def _rank_keys(value: Any, numbers: list[int]) -> None:
    if type(value) is dict:
        keys = sorted(value)
        if len(keys) > 1:
            ranks = {key: rank for rank, key in enumerate(keys)}
            numbers += [ranks[key] for key in value]
        value = [value[key] for key in keys]
    if type(value) is list:
        for item in value:
            if type(item) in (dict, list):
                _rank_keys(item, numbers)


def respelled(source: Json, spelling: bytes) -> Raw:
    """`spelling` must come from a message with the same digest. Every string and number keeps its bytes."""
    numbers = iter(msgpack.decode(spelling))
    message = fields_of(source)
    blocks = [_respelled_block(block, numbers) for block in items_of(message["content"])]
    return Raw(encode(message | {"content": blocks}))


def order_of_results(calls: list[str]) -> tuple[bytes, bytes]:
    """For the ids of a message's results: a digest that is the same in any order, and the order."""
    ranked = sorted(range(len(calls)), key=calls.__getitem__)
    return xxh3_64_digest(msgpack.encode(sorted(calls))), msgpack.encode(ranked)


def with_results_in_order(source: Json, order: bytes) -> Raw:
    """`order` must come from a message with results for the same calls. Its other blocks stay where they are."""
    message = fields_of(source)
    blocks = items_of(message["content"])
    places = [index for index, block in enumerate(blocks) if decode(fields_of(block)["type"]) == "tool_result"]
    by_id = sorted((blocks[index] for index in places), key=lambda block: str(decode(fields_of(block)["tool_use_id"])))
    for block, place in zip(by_id, msgpack.decode(order), strict=True):
        blocks[places[place]] = block
    return Raw(encode(message | {"content": blocks}))


def _respelled_block(source: Raw, numbers: Iterator[int]) -> Any:
    block: dict[str, Any] = fields_of(source)
    if (kind := decode(block["type"])) in CALLS:
        return _reordered_at(source, ("input",), numbers)
    if kind == "tool_addition":
        return _reordered_at(source, ("tool", "definition", "input_schema"), numbers)
    if kind == "tool_result" and not decode(block.pop("is_error", b"null")):
        return block | {"is_error": False} if next(numbers) else block
    return source


def _reordered_at(source: Raw, path: tuple[str, ...], numbers: Iterator[int]) -> Any:
    if not path:
        return _reordered(source, numbers)
    if memoryview(source)[0] != _OBJECT or path[0] not in (fields := fields_of(source)):
        return source
    return fields | {path[0]: _reordered_at(fields[path[0]], path[1:], numbers)}


def _reordered(source: Raw, numbers: Iterator[int]) -> Any:
    opening = memoryview(source)[0]
    if opening == _ARRAY:
        return [_reordered(item, numbers) for item in items_of(source)]
    if opening != _OBJECT:
        return source
    fields = fields_of(source)
    keys = sorted(fields)
    order = [keys[next(numbers)] for _ in keys] if len(keys) > 1 else keys
    values = {key: _reordered(fields[key], numbers) for key in keys}
    return {key: values[key] for key in order}
