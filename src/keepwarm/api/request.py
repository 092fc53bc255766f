"""A Messages request, split once. Parts that were seen before are looked up by hash instead of decoded."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from operator import attrgetter
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from xxhash import xxh3_128_digest

from keepwarm.api.codec import canonical, decode, encode, fingerprint, hide_surrogates
from keepwarm.api.dialect import Dialect
from keepwarm.api.history import History, Openings, weight_of
from keepwarm.api.limits import MAX_JSON_DEPTH
from keepwarm.api.memo import Memo
from keepwarm.api.messages import Message, read_message
from keepwarm.api.system import System, is_billing_block, read_system
from keepwarm.api.tools import Tool, ToolEvent, ToolList, read_marked_tool

_T = TypeVar("_T")
_DIGEST_BYTES = 8
_thinking_of = attrgetter("thinking")
_DEFAULT_COMPACTION_TOKENS = 150_000
_fields = msgspec.json.Decoder(dict[str, list[Raw] | dict[str, Raw] | str | int | float | bool | None]).decode


class Unreadable(Exception):
    """The body is not a Messages request. The message names the fault and quotes nothing."""


class TooDeep(Unreadable):
    def __init__(self) -> None:
        super().__init__(f"the JSON is nested more than {MAX_JSON_DEPTH} levels deep")


def _split(body: bytes) -> dict[str, Any]:
    try:
        return _fields(body)
    except msgspec.DecodeError:
        return _fields(hide_surrogates(body))


def _shallow(raw: Raw) -> Raw:
    """`raw` is an item of a top-level field, so it starts at the third level."""
    if len(raw) < MAX_JSON_DEPTH or (data := bytes(raw)).count(b"{") + data.count(b"[") < MAX_JSON_DEPTH - 2:
        return raw
    level: list[Any] = [[decode(raw)]]
    for _ in range(MAX_JSON_DEPTH - 1):
        values = (value for outer in level for value in (outer.values() if type(outer) is dict else outer))
        if not (level := [value for value in values if type(value) in (dict, list)]):
            return raw
    raise TooDeep


@dataclass(slots=True)
class Request:
    body: bytes
    fields: dict[str, Any]  # in the client's order; the items of lists and objects are Raw
    history: History  # for a message by its index, since an item of `fields["messages"]` may hold several
    model: str
    fallbacks: tuple[str, ...]
    betas: tuple[str, ...]
    tools: ToolList
    system: System
    system_markers: tuple[tuple[int, bytes], ...]
    billing: Raw | None
    messages: list[Message]
    digests: memoryview
    notable: list[int]  # the indexes of the notable messages
    events: list[tuple[int, ToolEvent]]
    end: int  # the number of messages, less a trailing assistant turn
    effort: str | None
    is_streamed: bool
    asks_for_thinking: bool
    thread: str | None  # "create" or "continue", if the server holds the conversation
    keys: memoryview  # each message's cache key in turn
    outlines: bytes  # and its `outline`
    tokens_before: tuple[float, ...]  # an estimate for the messages before each index
    media_before: list[int]  # how many images and PDFs; empty if it has none
    cache_salts: tuple[
        bytes, bytes, bytes
    ]  # the settings whose change loses the cache from tools, system or messages on
    dialect: Dialect | None  # the format of `body` and `history`, if it is not Messages
    native: dict[str, Any]  # the fields as the client wrote them; `fields` itself unless there is a dialect

    def forget_text(self) -> None:
        """Let go of everything that points into the body."""
        self.body, self.fields, self.history, self.billing = b"", {}, History([]), None
        self.native = {}

    @property
    def has_betas_in_its_body(self) -> bool:
        return _is_for_invoke_model(self.fields)

    def system_with_first(self, block: bytes) -> list[Raw]:
        """`system` with one more block at its start, but behind a billing block, which must stay first."""
        theirs = self.fields.get("system") or []
        theirs = [Raw(encode({"type": "text", "text": theirs}))] if isinstance(theirs, str) else theirs
        billing = 1 if self.billing else 0
        return [*theirs[:billing], Raw(block), *theirs[billing:]]

    def option(self, name: str, key: str) -> Any:
        """One key of a top-level object, or None."""
        return _option(self.fields, name, key)

    def cache_parameters(self) -> dict[str, str]:
        """The settings that the cache depends on besides the prompt, each in a form to compare."""

        def whole(name: str) -> str:
            value = self.fields.get(name)
            return "" if value is None else canonical(decode(encode(value))).decode()

        thinking = self.option("thinking", "type"), self.option("thinking", "budget_tokens")
        output_format = self.option("output_config", "format")
        return {
            "thinking": " ".join(map(str, filter(None, thinking))),
            "tool_choice": whole("tool_choice"),
            "effort": str(self.effort or ""),
            "speed": whole("speed"),
            "output format": f"{fingerprint(repr(output_format).encode()):x}" if output_format else "",
        }

    @property
    def user(self) -> Any:
        return self.option("metadata", "user_id")

    @property
    def forced_tool(self) -> str | None:
        return str(self.option("tool_choice", "name")) if self.option("tool_choice", "type") == "tool" else None

    @property
    def thinks(self) -> bool:
        return self.option("thinking", "type") not in ("disabled", "between_tools")

    @property
    def has_thinking_budget(self) -> bool:
        return bool(self.option("thinking", "type") == "enabled")

    @property
    def wants_thinking_errors(self) -> bool:
        """The client has asked for a 400 when its thinking no longer fits the prompt."""
        binding = self.option("thinking", "block_binding")
        return isinstance(binding, dict) and binding.get("prefix_mismatch_behavior") == "error"

    @property
    def can_be_refreshed(self) -> bool:
        """The API refuses `max_tokens: 0` with these, and taking them out would name another cache entry."""
        is_constrained = self.option("output_config", "format") or self.option("tool_choice", "type") in ("any", "tool")
        is_special = self.thread or self.fields.get("compaction") or self.repeat_token
        return not (self.has_thinking_budget or is_constrained or is_special)

    @property
    def max_tokens(self) -> int:
        limit = self.fields.get("max_tokens")
        return limit if isinstance(limit, int) else 0

    @property
    def asks_for_compaction(self) -> bool:
        return bool(self.fields.get("compaction"))

    @property
    def asks_for_clearing(self) -> bool:
        edits = self.option("context_management", "edits")
        return isinstance(edits, list) and any(
            isinstance(edit, dict) and str(edit.get("type")).startswith("clear_") and edit.get("keep") != "all"
            for edit in edits
        )

    @property
    def compaction_trigger(self) -> int | None:
        """The size of prompt, in tokens, at which the server summarises it and then answers in the same reply."""
        match self.option("context_management", "edits"):
            case list(edits):
                compacting = [edit for edit in edits if isinstance(edit, dict) and "compact_" in str(edit.get("type"))]
            case _:
                return None
        match compacting:
            case [] | [{"pause_after_compaction": True}, *_]:
                return None
            case [{"trigger": {"value": int(tokens)}}, *_]:
                return tokens
        return _DEFAULT_COMPACTION_TOKENS

    @property
    def has_system_text_of_its_own(self) -> bool:
        """Whether a system message with text is in force. It outranks `system`, as would any text after it."""
        has_ended = False
        for message in reversed(self.messages[self.compacted_at + 1 :]):
            has_text = message.role == "system" and len(message.blocks) > len(message.events)
            if has_text and not (message.turn_scoped and has_ended):
                return True
            has_ended |= message.role == "user"
        return False

    @property
    def mcp_servers(self) -> set[Any]:
        return {decode(server).get("name") for server in self.fields.get("mcp_servers") or ()}

    @property
    def follows(self) -> str | None:
        """The token or message id by which it names the reply that it goes on from, if it does."""
        return self.repeat_token or self.option("thread", "previous_message_id") or None

    def prefix(self, count: int) -> int:
        """Identifies the first `count` messages."""
        return fingerprint(self.digests[: count * _DIGEST_BYTES]) if count <= len(self.messages) else -1

    def spelling_before(self, count: int) -> bytes:
        """Of the first `count` messages, in turn."""
        opening = self.history.opening
        known, start = (opening.spelling, len(opening.messages)) if len(opening.messages) <= count else (b"", 0)
        return known + b"".join([message.spelling for message in self.messages[start:count]])

    def turn_start(self, index: int) -> int:
        """A paused reply comes back as several assistant messages. This is the first of those up to `index`."""
        while index and self.messages[index - 1].role == "assistant":
            index -= 1
        return index

    def prefix_through(self, index: int, block: int) -> int:
        """What `prefix` would be if the messages ended with this block."""
        if index >= len(self.messages) or block >= len(self.messages[index].blocks):
            return -1
        return fingerprint(bytes(self.digests[: index * _DIGEST_BYTES]) + self.messages[index].blocks[block].digest)

    @property
    def repeat_token(self) -> str | None:
        """Present when the API requires this request to repeat an earlier one."""
        credit = self.fields.get("fallback_credit_token")
        token = credit if isinstance(credit, str) else self.option("fallback_credit_token", "token")
        return token or self.option("resumption", "token") or None

    @property
    def compacted_at(self) -> int:
        """The index of the last compaction block's message, or -1."""
        return next((index for index, event in reversed(self.events) if event.kind == "reset"), -1)

    @property
    def inline_tools(self) -> list[Tool]:
        """The definitions in the client's own tool_addition blocks, in order."""
        return [event.tool for _, event in self.events if event.tool and not event.compacted]

    @property
    def declared_digests(self) -> set[str]:
        """Of every definition that the client itself sends."""
        return {tool.digest for tool in (*self.tools.entries, *self.inline_tools)}

    def has_new_input_before(self, index: int) -> bool:
        """Whether the last turn before this message, system messages aside, is more than tool results."""
        earlier = (self.messages[at] for at in reversed(range(index)))
        return next((message.new_input for message in earlier if message.role != "system"), False)

    def replays_thinking(self, stripped: frozenset[int] = frozenset(), start: int = 0) -> bool:
        thoughts = filter(None, map(_thinking_of, reversed(self.messages[start:])))
        return any(thinking[-1] not in stripped for thinking in thoughts)


class Reader:
    """Remembers the parts that it has read. Callers give each credential its own secret `seed`."""

    def __init__(self) -> None:
        self._messages: Memo[Message] = Memo(64 * 2**20)
        self._openings = Openings(64 * 2**20)
        self._heads: Memo[Any] = Memo(32 * 2**20)

    def read(
        self,
        body: bytes,
        betas: tuple[str, ...] = (),
        *,
        seed: int = 0,
        model: str | None = None,
        dialect: Dialect | None = None,
    ) -> Request:
        try:
            # The same bytes say something else in a dialect, so they are remembered under another seed.
            return self._read(body, betas, seed ^ 1 if dialect else seed, model, dialect)
        except RecursionError as error:
            raise TooDeep from error
        except KeyError as error:
            raise Unreadable(f"a field is missing: {error}") from error
        except ValueError as error:
            raise Unreadable(str(error)) from error
        except (TypeError, AttributeError) as error:
            raise Unreadable("a field has the wrong type") from error

    def _read(self, body: bytes, betas: tuple[str, ...], seed: int, model: Any, dialect: Dialect | None) -> Request:
        native, history = self._openings.split(body, seed, _split)
        fields = native
        if dialect:
            fields = dialect.read_fields(native, lambda part, source, read: self._head(part, source, seed, read))
        if _is_for_invoke_model(fields):
            betas = _betas_in(fields.get("anthropic_beta"))
        model = model or fields["model"]
        opening, raws, system = history.opening, history.rest, fields.get("system") or []
        if not (isinstance(model, str) and isinstance(raws, list) and raws and isinstance(system, str | list)):
            raise TypeError
        for name, value in fields.items():
            if name not in ("messages", "tools", "system") and isinstance(value, list | dict):
                for raw in value.values() if isinstance(value, dict) else value:
                    decode(_shallow(raw))  # the split does not check the encoding
        known = self._messages.young.get
        rest = [known(xxh3_128_digest(raw, seed)) or self._message(raw, seed, dialect) for raw in raws]
        self._openings.remember(history, rest, seed)
        messages = [*opening.messages, *rest]
        billing = system[0] if system and isinstance(system, list) and is_billing_block(system[0]) else None
        system = system[1:] if billing else system
        source = system.encode() if isinstance(system, str) else b"".join(system)
        prompt, system_markers = self._head(type(system), source, seed, lambda: _read_system(system))
        notable = [*opening.notable, *(i for i, message in enumerate(rest, len(opening.messages)) if message.notable)]
        has_media = opening.has_media_with(rest)
        end = len(messages)
        while end and messages[end - 1].role == "assistant":
            end -= 1
        return Request(
            body,
            fields,
            history,
            model,
            _fallbacks(fields.get("fallbacks")),
            betas,
            self._tools(fields.get("tools") or [], seed),
            prompt,
            system_markers,
            billing,
            messages,
            memoryview(opening.digests + b"".join([message.digest for message in rest])),
            notable,
            [(index, event) for index in notable for event in messages[index].events],
            end,
            _option(fields, "output_config", "effort"),
            fields.get("stream") is True,
            _option(fields, "thinking", "type") in ("adaptive", "enabled"),
            str(_option(fields, "thread", "type")) if fields.get("thread") else None,
            memoryview(opening.keys_with(rest)),
            opening.outlines_with(rest),
            opening.tokens_with(rest),
            [*accumulate([message.media for message in messages], initial=0)] if has_media else [],
            _cache_salts(fields, has_images=has_media and any(map(attrgetter("has_image"), messages))),
            dialect,
            native,
        )

    def _message(self, raw: Raw, seed: int, dialect: Dialect | None) -> Message:
        key = xxh3_128_digest(memoryview(raw), seed)
        if (message := self._messages.get(key)) is None:
            message = dialect.read_message(_shallow(raw)) if dialect else read_message(_shallow(raw))
            self._messages.put(key, message, weight_of(message, raw))
        return message

    def _tools(self, raws: list[Raw], seed: int) -> ToolList:
        def read_one(raw: Raw) -> Any:
            return self._head("tool", memoryview(raw), seed, lambda: read_marked_tool(_shallow(raw)))

        return self._head("tools", b"".join(raws), seed, lambda: ToolList.of([*map(read_one, raws)]))

    def _head(self, part: object, source: bytes | memoryview, seed: int, read: Callable[[], _T]) -> _T:
        key = (part, xxh3_128_digest(source, seed))
        known: _T | None = self._heads.get(key)
        if known is None:
            known = read()
            self._heads.put(key, known, 2 * len(source) + 500)
        return known


def _option(fields: dict[str, Any], name: str, key: str) -> Any:
    section = fields.get(name)
    return decode(section[key]) if isinstance(section, dict) and key in section else None


def _is_for_invoke_model(fields: dict[str, Any]) -> bool:
    """Bedrock's InvokeModel reads betas from the body, and ignores the header."""
    return str(fields.get("anthropic_version")).startswith("bedrock-")


def _betas_in(listed: Any) -> tuple[str, ...]:
    return (listed,) if isinstance(listed, str) else tuple(str(decode(beta)) for beta in listed or ())


def _cache_salts(fields: dict[str, Any], *, has_images: bool) -> tuple[bytes, bytes, bytes]:
    def raw(name: str, *keys: str) -> bytes:
        section = fields.get(name)
        return b" ".join([section.get(key, b"") for key in keys]) if isinstance(section, dict) else b""

    for_all = raw("thinking", "type", "budget_tokens") + raw("output_config", "format")
    choice = raw("tool_choice", "type", "name", "disable_parallel_tool_use").replace(b'"auto"', b"").strip()
    return for_all, b"fast" * (fields.get("speed") == "fast"), choice + b"images" * has_images


def _read_system(source: str | list[Raw]) -> tuple[System, tuple[tuple[int, bytes], ...]]:
    return read_system(source if isinstance(source, str) else [*map(_shallow, source)])


def _fallbacks(chain: Any) -> tuple[str, ...]:
    """The string "default" is kept as a name, which the profiles resolve for the model."""
    return (chain,) if isinstance(chain, str) else tuple(str(decode(entry)["model"]) for entry in chain or ())
