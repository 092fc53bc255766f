"""Explaining agents' transcripts: each file alone, and then together, since a fork copies its original's rows."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct, msgpack, structs

from keepwarm.analysis.explain import agents, hazards
from keepwarm.analysis.explain.files import Format, records
from keepwarm.analysis.explain.misses import (
    Finding,
    Record,
    as_changes,
    diagnose,
    lost_tokens,
    may_have_missed,
    refusal,
)
from keepwarm.analysis.explain.report import Damage, ExplainedConversation, ExplainedRequest
from keepwarm.analysis.explain.transcripts import NEW_INPUT, SIDE, Transcript, TranscriptCall
from keepwarm.analysis.explain.values import seconds
from keepwarm.api.errors import read_complaint
from keepwarm.api.limits import LONG, SHORT
from keepwarm.api.profiles import Model, Profiles
from keepwarm.api.tools import Tool
from keepwarm.text import printable

if TYPE_CHECKING:
    from keepwarm.analysis.explain.shapes import Shapes

_PARALLEL_FROM_BYTES = 32 * 2**20
_MOST_WORKERS = 4
_BATCH_BYTES = 4 * 2**20
_A_TURN_TOKENS = 1024  # a smaller loss is one turn written again, not a change at the front
_DIALECTS: dict[Format, agents.Dialect] = {"pi": agents.pi, "opencode": agents.opencode}


class Session(NamedTuple):
    format: Format
    paths: list[Path]  # It is one file, but for old versions of opencode, which keep a file for each message.


class _FileThread(Struct, array_like=True):
    conversation: ExplainedConversation
    calls: list[str]  # the id of each step
    shapes: list[str]  # and its key in `_File.tools`
    second_hand: bool  # see `TranscriptCall.second_hand`


class _File(Struct, array_like=True):
    began: str
    threads: list[_FileThread]
    tools: dict[str, tuple[Tool, ...]]
    damage: Damage


def explain_transcripts(
    sessions: Sequence[Session], profiles: Profiles, advance: Callable[[int], None]
) -> tuple[list[ExplainedConversation], list[Damage]]:
    """`advance` is told of the bytes read."""
    files: list[_File] = []
    tools: dict[str, tuple[Tool, ...]] = {}
    for file in _read_all(sessions, profiles, advance):
        tools |= file.tools
        files.append(structs.replace(file, tools={}))
    conversations: dict[str, ExplainedConversation] = {}
    seen: dict[str, ExplainedRequest] = {}
    threads = [thread for file in sorted(files, key=lambda file: file.began) for thread in file.threads]
    for thread in sorted(threads, key=lambda thread: thread.second_hand):
        steps, thread.conversation.steps = thread.conversation.steps, []
        kept = conversations.setdefault(thread.conversation.id, thread.conversation).steps
        for call, shape, step in zip(thread.calls, thread.shapes, steps, strict=True):
            original = seen.setdefault(call, step)
            if original is step:
                step.tools = tools.get(shape)
                kept.append(step)
            elif step.usage and original.usage and step.usage.output > original.usage.output:
                original.usage, original.cost_usd = step.usage, step.cost_usd
    for conversation in conversations.values():
        conversation.number_misses()
        conversation.warnings += hazards.repeated_compaction(conversation)
    return [c for c in conversations.values() if c.steps], [file.damage for file in files if file.damage.count]


def _read_all(sessions: Sequence[Session], profiles: Profiles, advance: Callable[[int], None]) -> Iterator[_File]:
    batches: list[list[Session]] = []
    sizes: list[int] = []
    for session in sessions:
        if not sizes or sizes[-1] >= _BATCH_BYTES:
            batches.append([])
            sizes.append(0)
        batches[-1].append(session)
        sizes[-1] += sum(path.stat().st_size for path in session.paths)
    workers = min(_MOST_WORKERS, os.cpu_count() or 1, len(batches))
    if workers < 2 or sum(sizes) < _PARALLEL_FROM_BYTES:
        for size, batch in zip(sizes, batches, strict=True):
            yield from (_explain_file(session, profiles) for session in batch)
            advance(size)
        return
    from concurrent.futures import ProcessPoolExecutor

    read = msgpack.Decoder(list[_File]).decode
    # Rows and calls form no cycles, so the workers need no collector.
    with ProcessPoolExecutor(workers, initializer=gc.disable) as pool:
        for size, packed in zip(sizes, pool.map(_in_worker, batches, [profiles.models] * len(batches)), strict=True):
            yield from read(packed)
            advance(size)


def _in_worker(sessions: list[Session], models: dict[str, Model]) -> bytes:
    """MessagePack crosses to the parent several times as fast as a pickle."""
    profiles = Profiles(models, {})
    return msgpack.encode([_explain_file(session, profiles) for session in sessions])


def _explain_file(source: Session, profiles: Profiles) -> _File:
    path = source.paths[0] if len(source.paths) == 1 else source.paths[0].parent
    name = printable(str(path))
    transcript = Transcript(name, printable(path.stem), profiles)
    lines = enumerate(chain.from_iterable(map(records, source.paths)), 1)
    transcript.read(agents.as_rows(lines, _DIALECTS[source.format]) if source.format in _DIALECTS else lines)
    shapes = None
    if transcript.sent:
        from keepwarm.analysis.explain.shapes import Shapes  # It is slow to import, and seldom needed.

        shapes = Shapes(transcript, profiles)
    threads: dict[tuple[str, str], _FileThread] = {}
    for call in transcript.calls.values():
        thread = threads.get(call.thread)
        if thread is None:
            session, agent = call.thread
            conversation = ExplainedConversation(f"{session}/{agent}" if agent else session, source=name)
            conversation.kind = "side" if agent == SIDE else "subagent" if agent else "main"
            if shapes and (view := shapes.view(call)):
                conversation.warnings += view.warnings(conversation.id)
            thread = threads[call.thread] = _FileThread(conversation, [], [], call.second_hand)
        thread.conversation.steps.append(_step(call, shapes, profiles))
        thread.calls.append(call.id)
        thread.shapes.append(shapes.note_tools(call) if shapes else "")
        if call.refusal and (miss := refusal(read_complaint(400, call.refusal.encode()).topic, call.refusal)):
            thread.conversation.steps.append(ExplainedRequest(call.model, seconds(call.answered), None, None, miss))
            thread.calls.append(f"after {call.id}")
            thread.shapes.append("")
    return _File(transcript.began, [*threads.values()], shapes.tools if shapes else {}, transcript.damage)


def _step(call: TranscriptCall, shapes: "Shapes | None", profiles: Profiles) -> ExplainedRequest:
    paid, before = call.paid, call.before
    call.before = None  # Freeing one long chain at the end would overflow the stack.
    step = ExplainedRequest(call.model, seconds(call.asked or call.answered), paid.total, paid.cost_usd)
    if paid.last.write_5m:
        call.lifetime = SHORT
    else:
        call.lifetime = LONG if paid.last.write_1h else before.lifetime if before else SHORT
    if before is None:
        return step
    suspect = may_have_missed(before.paid.last, paid.first)
    may_have_changed = shapes or call.events or call.model != before.model
    if suspect or may_have_changed:
        logged = shapes.differences(before, call) if shapes else None
        events = [event for event in call.events if event.name != NEW_INPUT]
        findings = [*events, *_guesses(before, call, shapes_known=logged is not None), *(logged or ())]
        if suspect and not findings:
            findings += _after_new_input(before, call, shapes_known=logged is not None)
        step.changes = as_changes(findings)
        if suspect:
            then, now = before.start_time(), call.start_time()
            idle = None if then is None or now is None else now - then
            model = profiles.get(call.model).model
            record = Record(paid, model, before.paid.last, idle, before.lifetime, findings, call.api_reason, seen=False)
            step.miss = diagnose(record)
    return step


def _after_new_input(before: TranscriptCall, call: TranscriptCall, *, shapes_known: bool) -> Iterator[Finding]:
    """Where nothing better is known, what came just before the miss, and how much of the prompt survived it."""
    inputs = dict.fromkeys(event.detail for event in call.events if event.name == NEW_INPUT)
    read, after = call.paid.first.read, f"after {' and '.join(inputs)}"
    if inputs and read:
        fix = "The client or the API rewrote earlier turns there, as when thinking or a reminder is dropped. "
        fix += "`keepwarm run --observe` shows where."
        detail = f"{after}, only the first {read:,} of {before.paid.last.cached:,} cached tokens were read"
        yield Finding("history_changed", detail, inferred=True, fix=fix, weak=True)
    elif inputs and not shapes_known:
        fix = "The client probably built its tools or system prompt anew there. `keepwarm run --observe` shows how."
        yield Finding("system_changed", f"{after}, nothing was read", inferred=True, fix=fix, weak=True)


def _guesses(before: TranscriptCall, call: TranscriptCall, *, shapes_known: bool) -> Iterator[Finding]:
    was, now = before.paid.last, call.paid.first
    if was.write_5m and not was.write_1h and now.write_1h:
        yield Finding("marker_changed", "the lifetime went from 5m to 1h", inferred=True)
    if now.prompt < was.cached:
        detail = f"the prompt shrank from {was.prompt:,} to {now.prompt:,} tokens"
        yield Finding("history_changed", detail, inferred=True, weak=True)
    if was.cached and not now.cached:
        yield Finding("no_marker", "nothing was read or written", inferred=True)
    if shapes_known:
        return
    if call.model != before.model:
        yield Finding("model_changed", f"model changed: {before.model} -> {call.model}")
    at_the_front = now.read != was.read or lost_tokens(was, now) >= _A_TURN_TOKENS
    if before.searches_tools and not before.had_loaded and at_the_front:
        detail = "ToolSearch loaded the first deferred tool"
        yield Finding("first_deferred_tool", detail, inferred=True, weak=not before.found_tools)
    if before.version and call.version and before.version != call.version:
        fix = "A new version has new tools and a new prompt. Upgrade between tasks."
        detail = f"Claude Code went from {before.version} to {call.version}"
        yield Finding("system_changed", detail, inferred=True, fix=fix)
    if before.opencode_agent != call.opencode_agent:
        fix = "Each agent has its own tools and prompt. Switch between tasks, or run behind keepwarm."
        detail = f"the agent changed from {before.opencode_agent} to {call.opencode_agent}"
        yield Finding("system_changed", detail, inferred=True, fix=fix)
    if before.paid.terms.fast != call.paid.terms.fast:
        detail = f"fast mode was turned {'on' if call.paid.terms.fast else 'off'}"
        yield Finding("parameter_changed", detail, name="speed", inferred=True)
