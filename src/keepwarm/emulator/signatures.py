"""Thinking and compaction signatures. Each carries all that is needed to check it, so they outlive the emulator."""

import base64
import secrets
from collections.abc import Mapping

import msgspec
from msgspec import Struct
from xxhash import xxh3_128_digest

from keepwarm.api.prompt import BINDING_BETA, THINKING_KINDS, Block, Json, Reading, digest_of
from keepwarm.emulator.call import ApiError, Submission
from keepwarm.emulator.signed import SignedReading, is_blank

_CHECKSUM_BYTES = 16
_SIGNED_KINDS = THINKING_KINDS | {"compaction"}


class _Seal(Struct, array_like=True, gc=False):
    """What a signed block was made over."""

    nonce: bytes
    content: bytes
    history: bytes
    tools: bytes
    system: bytes
    preamble: bool  # whether deferred tools had put their hidden text in front
    previous: bytes  # the nonce of the thinking block before it, so that a gap in the run shows
    organization: bytes = b""


_decode_seal = msgspec.msgpack.Decoder(_Seal).decode


def _write(seal: _Seal) -> str:
    packed = msgspec.msgpack.encode(seal)
    return base64.b64encode(xxh3_128_digest(packed) + packed).decode()


def _read(signature: str | None) -> _Seal | None:
    try:
        raw = base64.b64decode(signature or "", validate=True)
        checksum, packed = raw[:_CHECKSUM_BYTES], raw[_CHECKSUM_BYTES:]
        return _decode_seal(packed) if xxh3_128_digest(packed) == checksum else None
    except ValueError:
        return None


def _content(block: Json) -> bytes:
    if block["type"] == "compaction":
        return digest_of((block.get("content"), block.get("tool_changes") or None))
    return xxh3_128_digest(block.get("thinking", "").encode())


def _signature_field(block: Json) -> str:
    return "data" if block["type"] == "redacted_thinking" else "signature"


class Binding:
    """Checks the signed blocks of a request, hides those that are dropped, and signs those of the reply."""

    def __init__(self, call: Submission, reading: Reading, listings: Mapping[str, list[Json]]) -> None:
        self._call, self._reading = call, reading
        self.transformations: list[Json] = []
        self._preamble = reading.has_deferred and call.rules.deferred_preamble
        self._listings = listings
        self._tools = self._system = self._history = self._previous = b""
        self._signed: SignedReading | None = None
        if any(block.kind in _SIGNED_KINDS for block in reading.blocks):
            self._read_request()

    def _read_request(self) -> SignedReading:
        """Follow the request to its end. One with nothing signed in it is read only if its reply has to be signed."""
        signed = self._signed = SignedReading(self._call.request, self._call.profile, self._listings)
        self._tools, self._system = signed.tools_digest(self._call.rules), signed.system_digest(self._call.rules)
        blocks = signed.blocks
        summarized = max((i for i, b in enumerate(blocks) if b.kind == "compaction" and b.shown), default=0)
        for block, billed in zip(blocks[summarized:], self._reading.blocks[summarized:], strict=True):
            if block.kind in THINKING_KINDS:
                self._check_thinking(billed)
            elif block.segment == "messages":
                self._follow(block)
        return signed

    def sign(self, content: list[Json]) -> None:
        """Sign a reply's thinking blocks, and its compaction block if one was asked for, in place."""
        if not any(source["type"] in _SIGNED_KINDS for source in content):
            return
        signed = self._signed or self._read_request()
        for source in content:
            kind = source["type"]
            if kind in THINKING_KINDS or (kind == "compaction" and self._call.request.get("compaction")):
                nonce = secrets.token_bytes(8)
                seal = _Seal(
                    nonce, _content(source), self._history, self._tools, self._system, self._preamble, self._previous
                )
                seal.organization = self._call.organization
                source[_signature_field(source)], self._previous = _write(seal), nonce
            else:
                self._follow(signed.read(source, "", "messages", "assistant"))

    def _follow(self, block: Block) -> None:
        if block.kind == "compaction":
            if block.shown:
                self._history, self._previous = self._resume(block), b""
        elif block.kind != "mcp_tool_listing" and not is_blank(block.source):
            self._history = xxh3_128_digest(self._history + block.digest)

    def _resume(self, block: Block) -> bytes:
        """A signed summary stands for the history that it replaced, so the turns kept behind it stay valid."""
        seal = _read(block.source.get("signature"))
        if seal is None:
            return block.digest
        if not self._call.has_beta("compact", "2026-09-04"):
            raise ApiError(f"{block.path}: a signed compaction block requires the compact-2026-09-04 beta")
        if block.path != "messages.0.content.0":
            raise ApiError(f"{block.path}: the compaction block must come first", "compaction_block_misplaced")
        if seal.content != _content(block.source):
            raise ApiError(f"{block.path}: the compaction block was modified", "compaction_tool_changes_mismatch")
        return seal.history

    def _check_thinking(self, block: Block) -> None:
        call, field = self._call, _signature_field(block.source)
        seal = _read(block.source[field])
        if seal is None and call.rules.accepts_foreign_signatures:
            return
        if seal is None or seal.content != _content(block.source):
            if seal and not any(m["role"] == "assistant" for m in call.request["messages"][block.message + 1 :]):
                raise ApiError(
                    f"{block.path}: `thinking` or `redacted_thinking` blocks in the latest assistant message cannot be "
                    "modified. These blocks must remain as they were in the original response."
                )
            raise ApiError(f"{self._merged_path(block)}: Invalid `{field}` in `{block.kind}` block")
        if call.profile.model.binds_thinking and seal.organization != call.organization:
            self._drop(block, "organization_binding_mismatch")
            return
        difference = call.profile.model.binds_thinking and self._difference(seal)
        if difference:
            outcome = self._outcome()
            if outcome == "error":
                raise self._mismatch(block, difference)
            if outcome == "drop_block":
                self._drop(block, "prefix_binding_mismatch")
                return
            allowed = {"type": "thinking_mismatch_allowed", "path": block.path, "reason": "prefix_binding_mismatch"}
            self.transformations.append(allowed)
        self._previous = seal.nonce

    def _drop(self, block: Block, reason: str) -> None:
        block.shown = False
        self.transformations.append({"type": "thinking_dropped", "path": block.path, "reason": reason})

    def _difference(self, seal: _Seal) -> str | None:
        if seal.system != self._system:
            return "The `system` prompt differs from the one this block was created with."
        if seal.tools != self._tools:
            return "The `tools` differ from the ones this block was created with."
        binds_preamble = (
            self._call.rules.preamble_binds_thinking and self._call.profile.model.prefix_check == "enforced"
        )
        if binds_preamble and seal.preamble != self._preamble:
            return (
                "The `tools` have gained their first deferred tool, or lost their last, since this block was created."
            )
        if seal.history != self._history:
            return "The messages before this block differ from the ones it was created with."
        if self._previous and seal.previous != self._previous:
            return "The thinking block before this one is not the one it was created after."
        return None

    def _outcome(self) -> str:
        call = self._call
        if asked := ((call.request.get("thinking") or {}).get("block_binding") or {}).get("prefix_mismatch_behavior"):
            return str(asked)
        if call.batch:
            return "drop_block"
        lenient = call.profile.model.prefix_check == "conditional" and not call.rules.conditional_prefix_check
        return "allow" if lenient else "error"

    def _mismatch(self, block: Block, difference: str) -> ApiError:
        needs = f"That setting requires the `{BINDING_BETA}` value in the `anthropic-beta` header. "
        return ApiError(
            f"{self._merged_path(block)}: Invalid `signature` in `thinking` block. The block is bound to a different "
            'conversation. Remove the block, or set `thinking.block_binding.prefix_mismatch_behavior` to "drop_block". '
            f"{'' if BINDING_BETA in self._call.betas else needs}{difference}"
        )

    def _merged_path(self, block: Block) -> str:
        """The API counts system messages, and repeats of a role, as part of the message before them."""
        index, role = -1, ""
        for message in self._call.request["messages"][: block.message + 1]:
            if message["role"] not in ("system", role):
                index, role = index + 1, message["role"]
        return f"messages.{index}.content.{block.path.rpartition('.')[2]}"
