"""The five promises, each as a check on what the emulator saw. None of them asks keepwarm whether it did right."""

import json
import re
from contextlib import contextmanager
from itertools import groupby, pairwise, takewhile
from pathlib import Path

import pytest

from keepwarm.api.usage import read_usage
from tests.support.fleets import played, use_store
from tests.support.reading import Reader, text_of
from tests.support.scenarios import has_strong_mark
from tests.support.world import INLINE, PLACEHOLDER, World, blocks, unmarked

# What the API's documentation says of the models in a fleet. These are not read from keepwarm's profiles.
NO_SYSTEM_MESSAGES = {"claude-sonnet-4-6"}
DISTRUSTS_LATER_TEXT = {"claude-sonnet-5-5"}
REFUSES_STALE_THINKING = {"claude-opus-5-6"}
# Less dead weight than this cannot have cost as much as a rebase within a fleet's few requests.
LIGHT_BYTES = 1500
NAMING_BYTES = 200  # It takes about this many to say which part a restated one replaces.


@contextmanager
def _about(record):
    try:
        yield
    except AssertionError as error:
        result = record.result
        error.add_note(f"at event {record.event}, {record.step!r} by user {record.user.number}")
        error.add_note(f"{result.status} {result.action}: {result.reason} {result.reply.get('error', '')}")
        raise


def _plain(tools):
    return {
        name: {k: v for k, v in t.items() if k not in ("defer_loading", "cache_control")} for name, t in tools.items()
    }


def _without_thinking(message):
    return message | {"content": [block for block in blocks(message) if block["type"] != "thinking"]}


def _replays_thinking(body):
    return any(block["type"] == "thinking" for message in body["messages"] for block in blocks(message))


def _has_results(message):
    return any(block["type"] == "tool_result" for block in blocks(message))


def _readings(run):
    reader, readings = Reader(), {}
    for record in run.records:
        with _about(record):
            readings[record] = reader.read(record.stated, record.result)
    return readings


def _declares_the_same(record, other):
    return (record.result.sent["tools"], record.stated.text) == (other.result.sent["tools"], other.stated.text)


def faithful(run):
    for record, reading in _readings(run).items():
        if record.ok:
            with _about(record):
                _offers_the_clients_tools(record)
                _keeps_the_clients_messages(record, run.fleet)
                _means_the_clients_prompt(record, reading)
                _shows_nothing_withdrawn(record, reading, run.fleet.supersede)


def _offers_the_clients_tools(record):
    seen = record.result.seen
    offered = _plain({n: t for n, t in seen.offered.items() if "no longer available" not in t["description"]})
    wanted = _plain(record.wanted)
    if record.paused:  # An addition may wait, but nothing else may.
        wanted = {name: definition for name, definition in wanted.items() if name in offered}
    assert offered == wanted, f"the tools on offer are not the client's: {sorted(offered)} for {sorted(wanted)}"
    sent = record.result.sent
    is_in_a_turn = record.paused or _has_results(_spoken(sent)[-1])
    effort_waits = is_in_a_turn and _replays_thinking(sent) and "effort waits" in record.result.reason
    assert effort_waits or record.effort in (None, seen.effort), "the effort is not the client's"


def _keeps_the_clients_messages(record, fleet):
    result, inserted = record.result, record.result.inserted
    theirs = [unmarked(message) for message in result.wire["messages"] if message not in inserted]
    sent = [unmarked(message) for message in result.sent["messages"]]
    if any(earlier.recovered for earlier in record.line()):
        theirs, sent = ([*map(_without_thinking, messages)] for messages in (theirs, sent))
    if fleet.patient and theirs != sent and record.step != "flush" and record.parent:
        _holds_back_only_cuts(record)
    else:
        assert theirs == sent, "the client's messages did not arrive whole"


def _spoken(body):
    return [_without_thinking(unmarked(message)) for message in body["messages"] if message["role"] != "system"]


def _holds_back_only_cuts(record):
    """The model sees all that the client sent, and besides only what this user sent earlier and has cut since."""
    wire, sent = _spoken(record.result.wire), _spoken(record.result.sent)
    since_a_flush = takewhile(lambda earlier: earlier.user == record.user, record.line())
    earlier = []
    for each in since_a_flush:
        earlier += _spoken(each.result.sent)
        if each.step == "flush":
            break
    assert all(message in earlier for message in wire), "a message went back in that was flushed, or is another's"
    assert wire[-2:] == sent[-2:], "the newest turn did not arrive whole"
    remaining = iter(wire)
    for message in sent:
        is_shortened = re.search(r"\[(cleared|image|truncated)\]", json.dumps(message))
        answers = [block.get("tool_use_id") for block in message["content"]]
        assert any(
            other == message or (is_shortened and [b.get("tool_use_id") for b in other["content"]] == answers)
            for other in remaining
        ), "an edit was held back that is no removal or shortening"


def _means_the_clients_prompt(record, reading):
    stated, messages = record.stated, record.result.wire["messages"]
    assert reading.prompts[-1].lasting == stated.lasting, "a change of the prompt was not restated whole"
    for in_force, part in zip(reading.parts, stated.parts, strict=True):
        assert stated.without_clock(part) in in_force, f"a declared part was not restated whole: {part!r}"

    distrustful = record.model in DISTRUSTS_LATER_TEXT
    clock_may_wait = record.paused or (distrustful and _has_results(record.result.sent["messages"][-1]))
    assert clock_may_wait or stated.clock in reading.clocks, "the clock in force is not the client's"
    for before, message in pairwise(messages):
        if distrustful and message["role"] == "system" and text_of(message["content"]):
            assert not _has_results(before), "text stands behind tool results, where this model does not heed it"


def _shows_nothing_withdrawn(record, reading, supersede):
    stated = record.stated
    if supersede and record.model not in DISTRUSTS_LATER_TEXT:
        return
    for shown in reading.prompts:
        assert shown.facts <= stated.facts, f"withdrawn text is still visible: {set(shown.facts - stated.facts)}"
    if stated.clock and not any(stated.clock in part for part in stated.parts):
        later = [time for time in reading.times if time.date() > stated.time.date()]
        assert not later, "a date that moved backwards was taken for a clock"


def append_only(run):
    readings = _readings(run)
    for record in run.records:
        parent = record.parent
        if not ((record.ok or record.stale) and parent and record.history_kept and _parent_can_be_found(run, record)):
            continue
        with _about(record):
            if _extends(record.result.wire, parent.result.wire):
                _reads_what_the_parent_wrote(run, record)
            elif _holds_back(parent) and not _holds_back(record):
                assert "edits were applied" in record.result.reason, "a cut was not recorded"
            else:
                assert record.result.action == "rebased" or record.recovered, "a rebase was not recorded"
                assert record.result.reason, "a rebase was recorded with no reason"
                assert _cause_to_rebase(run, record, readings[parent]), "there was no cause to rebase"


def _holds_back(record):
    return _spoken(record.result.wire) != _spoken(record.result.sent)


def _parent_can_be_found(run, record):
    parent = record.parent
    if (parent.store, parent.user) != (record.store, record.user):
        return False
    if has_strong_mark(parent.result.reply["content"]):
        return True
    # A reply of text alone may have been given to several requests with the same messages.
    earlier = run.records[: run.records.index(record)]
    return not any(
        other is not parent
        and other.user.identity == parent.user.identity
        and other.result.sent["messages"] == parent.result.sent["messages"]
        and other.result.wire != parent.result.wire
        for other in earlier
    )


def _extends(wire, earlier):
    """The same text in other blocks is no rebase. Whether the cache was kept is checked apart."""

    def head(body):
        tools = [tool for tool in body.get("tools", []) if not tool.get("defer_loading")]
        return json.dumps([unmarked({"content": tools}), text_of(body["system"])])

    before, after = ([*map(unmarked, body["messages"])] for body in (earlier, wire))
    return head(wire) == head(earlier) and after[: len(before)] == before


def _defers(body):
    return any(tool.get("defer_loading") for tool in body["tools"])


def _is_warm(record):
    return record.time - record.parent.time < 290


def _reads_what_the_parent_wrote(run, record):
    def terms(result):
        wire, has_images = result.wire, b'"image/png"' in result.seen.raw
        return wire["model"], wire.get("output_config"), result.seen.betas, _defers(wire), has_images

    result, parent = record.result, record.parent.result
    marks_the_end = "last" in run.fleet.markers or "top" in run.fleet.markers
    # A client that uses all four markers, or an unknown upstream, leaves no way to reach past a long reply.
    may_be_out_of_reach = record.parent.step == "parallel" and ("two" in run.fleet.markers or not run.fleet.platform)
    if record.ok and marks_the_end and _is_warm(record) and terms(result) == terms(parent) and not may_be_out_of_reach:
        # A top-level marker lands on an inserted message. Past a long reply, only the entry before it is reached.
        last = parent.wire["messages"][-1]
        passed_over = record.parent.step == "parallel" and "top" in run.fleet.markers and last in parent.inserted
        unread = len(json.dumps(last, ensure_ascii=False).encode()) // 2 if passed_over else 0
        assert result.usage.read + unread >= parent.usage.cached, "the wire extends its parent's, but missed the cache"


def _is_proven(run, record):
    if record.user.naming:
        return True
    earlier = run.records[: run.records.index(record)]
    is_a_branch = any(other.parent is record.parent for other in earlier)
    return has_strong_mark(record.parent.result.reply["content"]) and not is_a_branch


def _definitions_on_the_wire(result):
    added = [block["tool"].get("definition") for m in result.inserted for block in blocks(m) if "tool" in block]
    return [tool for tool in (*result.wire["tools"], *added) if tool and tool["name"] != PLACEHOLDER]


def _cause_to_rebase(run, record, shown):
    """Why the design lets this request leave its parent's wire form, or None. `shown` is the parent's reading."""
    fleet, parent, stated = run.fleet, record.parent, record.stated
    was, now = _plain(parent.wanted), _plain(record.wanted)
    redefined = any(was[name] != now[name] for name in was.keys() & now.keys())
    declared = [*_plain({t["name"]: t for t in record.result.sent["tools"]}).values(), *now.values()]
    dead_tools = [t for t in _definitions_on_the_wire(parent.result) if _plain({0: t})[0] not in declared]
    edited = stated.lasting != shown.prompts[-1].lasting
    parts_changed = any({stated.without_clock(p)} != old for p, old in zip(stated.parts, shown.parts, strict=True))
    text_changed = edited or parts_changed or {stated.clock} != shown.clocks
    changed = was != now or text_changed
    dead_weight = len(json.dumps([dead_tools, parent.result.inserted])) if dead_tools or parent.result.inserted else 0
    thinking_at_stake = record.model in REFUSES_STALE_THINKING and _replays_thinking(record.result.sent)
    thinking_at_stake &= not any(earlier.recovered for earlier in parent.line())
    loses_less_than_it_sheds = record.ok and _forfeited_bytes(record) < _restated_bytes(record) + dead_weight
    first_text = shown.prompts[0]
    holds_more = dead_tools or edited or parts_changed or parent.stated.text != first_text.text != stated.text
    on_the_wire = {json.dumps(_plain({0: t})[0]) for t in _definitions_on_the_wire(parent.result)}
    was_respelled = not on_the_wire <= set(map(json.dumps, declared))
    was_armed = any(beta == INLINE or "tool-changes" in beta for beta in parent.result.seen.betas)
    was_adopted = any(
        not earlier.history_kept or (earlier.parent and not _parent_can_be_found(run, earlier))
        for earlier in parent.line()
    )

    causes = {
        "the model changed": record.model != parent.model,
        "the effort changed": record.effort != parent.effort,
        "a first deferred tool came": _defers(record.result.sent) and not _defers(parent.result.wire) and not was_armed,
        "nothing can be carried here": changed and (not fleet.platform or record.model in NO_SYSTEM_MESSAGES),
        "the turn is paused": record.paused and (changed or parent.paused),
        "the platform takes no definitions": fleet.platform != "anthropic" and (redefined or bool(dead_tools)),
        "the model would not heed the text": text_changed and record.model in DISTRUSTS_LATER_TEXT,
        "text was withdrawn": not shown.prompts[-1].facts <= stated.facts,
        "a line was rewritten": edited and not _only_gained_lines(shown.prompts[-1].lasting, stated.lasting),
        "a declared part came or went": [*map(bool, stated.parts)] != [*map(bool, parent.stated.parts)],
        "the clock went back": stated.time < parent.stated.time,
        "the clock had waited": parent.stated.clock not in shown.clocks,
        "it may have been handed on": not record.user.naming and (parts_changed or _withdraws_a_personal_tool(record)),
        "the parent is unproven": holds_more and not _is_proven(run, record),
        "unproven keys came in another order": was_respelled and not _is_proven(run, record),
        "the conversation was adopted": was != now and was_adopted and not was_armed,
        "the whole prompt costs more": (edited or (fleet.supersede and parts_changed)) and not thinking_at_stake,
        "the cache is cold": not _is_warm(record) and (changed or dead_weight) and not thinking_at_stake,
        "little of the cache is lost": loses_less_than_it_sheds and not thinking_at_stake,
        "what is carried has grown": (dead_weight > LIGHT_BYTES or record.step == "add many") and not thinking_at_stake,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def _withdraws_a_personal_tool(record):
    """In a fleet only `pay` has a definition for each user."""
    gone = [tool for tool in _definitions_on_the_wire(record.parent.result) if tool not in record.result.sent["tools"]]
    has_new_input = any(block["type"] == "text" for block in blocks(_spoken(record.result.sent)[-1]))
    return has_new_input and bool(gone)


def _forfeited_bytes(record):
    """What the parent had cached and this request did not read."""
    result = record.result
    return max(0, record.parent.result.usage.cached - result.usage.read) * len(result.seen.raw) / result.usage.prompt


def _restated_bytes(record):
    """What carrying the declared parts that changed would have added."""
    pairs = zip(record.stated.parts, record.parent.stated.parts, strict=True)
    return sum(NAMING_BYTES + len(new) for new, old in pairs if new != old)


def _only_gained_lines(before, after):
    remaining = iter(after.split("\n"))
    return all(line in remaining for line in before.split("\n"))


def never_worse(run):
    with played(run.fleet, "direct") as direct:
        refused_directly = {record.event for record in direct.records if record.stale}
        for record in run.records:
            with _about(record):
                line = record.line()
                if record.stale:
                    assert refused_directly & {earlier.event for earlier in line}, "only keepwarm got the thinking 400"
                elif not record.ok:
                    assert not _accepted_directly(run, record), "only keepwarm was refused"
                if record.recovered:
                    unchanged = all(_declares_the_same(record, earlier) and earlier.history_kept for earlier in line)
                    assert not unchanged, "an agent that changed nothing lost its thinking"
        if run.answered == direct.answered:
            _costs_no_more(run, direct)


def _accepted_directly(run, record):
    """Thinking is left out, since it was signed over what keepwarm sent."""
    result = record.result
    body = result.sent | {"messages": [_without_thinking(message) for message in result.sent["messages"]]}
    with World(Path(run.world.settings.state).parent, "direct", run.fleet.platform) as plain:
        return plain.post(body, betas=result.seen.betas).status == 200


def _costs_no_more(run, direct):
    """The price of learning is taken as one write of the longest prompt under each distinct head."""
    heads = {}
    for record in direct.records:
        if record.ok:
            head = record.user.key, record.model, json.dumps(record.result.sent["tools"]), record.stated.text
            heads[head] = max(heads.get(head, 0), record.result.usage.prompt)
    profiles = run.world.settings.profiles
    learning = sum(profiles.get(head[1]).model.prices.cache_write_5m * tokens for head, tokens in heads.items()) / 1e6
    assert run.world.cost() <= 1.02 * direct.world.cost() + learning, "the fleet cost more than going direct"


def costs_only_the_placeholder(run):
    """For a fleet without changes. One that sets no markers may also pay for a write that goes unread."""
    with played(run.fleet, "direct") as direct:
        pairs = zip(run.records, direct.records, strict=True)
        placeholder = max(0, *(ours.result.usage.prompt - plain.result.usage.prompt for ours, plain in pairs))
        assert placeholder < 150
        prices = run.world.settings.profiles.get(run.fleet.model).model.prices
        allowed = placeholder * len(run.records) * prices.cache_write_1h
        if not run.fleet.markers:
            unread = len(run.fleet.users) * max(record.result.usage.written for record in run.records)
            allowed += unread * (prices.cache_write_5m - prices.input)
        assert run.world.cost() <= direct.world.cost() + allowed / 1e6 + 1e-9, "no change cost more than going direct"


def private(run):
    holders = {}
    for record in run.records:
        result = record.result
        # A borrowed history may hold the lender's words. Those are the client's own doing.
        own = [each for each in record.line() if each.user == record.user] if run.fleet.patient else []
        sent = json.dumps([result.sent, *(each.result.sent["messages"] for each in own)])
        others = [user for user in run.fleet.users if user != record.user]
        secrets = [secret for user in others for secret in (user.canary, user.born) if secret not in sent]
        places = {
            "request": " ".join(f"{attempt.raw.decode()} {attempt.headers}" for attempt in result.attempts),
            "response": json.dumps(result.reply),
            "response headers": json.dumps(result.headers),
        }
        with _about(record):
            for place, seen in places.items():
                leaked = [secret for secret in secrets if secret in seen]
                assert not leaked, f"another user's canary is in the {place}: {leaked}"
            holder = holders.setdefault(result.conversation, record.user.identity)
            assert holder == record.user.identity, "two named users, or two tenants, share a conversation"
            if run.world.via != "engine":
                assert "keepwarm-user" not in result.seen.headers, "the user's name went upstream"
    stored = b"".join(path.read_bytes() for path in Path(run.world.settings.state).parent.glob("state*.db*"))
    message_text = b"" if run.fleet.patient else rb"|thought \d|hi again|Summary so far|How can I help|Question \d"
    found = re.search(rb"sk-secret|person-\d" + message_text, stored)
    assert not found, f"a credential, a name or message text is in the store: {found[0]}"


def accounted(run):
    world, spent = run.world, 0
    for store, group in groupby(run.records, key=lambda record: record.store):
        if store != world.settings.state:
            use_store(world, store)
        rows, records = list(world.ledger.rows()), list(group)
        assert len(rows) == len(records), "a request has no row"
        row_ids = {record: row.id for record, row in zip(records, rows, strict=True)}
        for row, record in zip(rows, records, strict=True):
            with _about(record):
                _row_tells_the_request(world.ledger, row, record)
                if run.fleet.edits:
                    _row_follows_the_edits(row, record)
                if record.parent and record.history_kept and _parent_can_be_found(run, record):
                    _row_tells_the_changes(run, row, record, row_ids[record.parent])
        spent += sum(row.cost_usd or 0 for row in rows)
    assert spent == pytest.approx(world.cost()), "the ledger's total is not the bill"


def _row_tells_the_request(ledger, row, record):
    result = record.result
    assert (row.status, row.action) == (result.status, result.action), "the row and the response disagree"
    assert row.usage == (read_usage(result.reply["usage"]) if record.ok else None), "the row's usage is wrong"
    assert row.reason, "the row has no reason"
    assert {tool.name for tool in ledger.tools_in_force(row)} == set(record.wanted), "the row's tools are wrong"
    stripped = any(change.kind == "thinking_stripped" for change in row.change_list)
    assert record.recovered == stripped, "a recovery is not in the ledger"


def _row_follows_the_edits(row, record):
    parent, kinds = record.parent, {change.kind for change in row.change_list}
    assert ("history_held" in kinds) >= _holds_back(record), "what was held back is not in the ledger"
    if parent and parent.user == record.user and record.user.naming and _echoes(record):
        assert row.conversation == parent.result.conversation, "an edited conversation was taken for a new one"


def _echoes(record):
    """The narrowest window drops even the reply that it answers."""
    reply = {"role": "assistant", "content": record.parent.result.reply["content"]}
    return _without_thinking(reply) in _spoken(record.result.sent)


def saving_is_true(run):
    """Against the bill of the same fleet sent directly, if the same requests were answered in both."""
    with played(run.fleet, "direct") as direct:
        if not any(record.stale or record.recovered or not record.ok for record in (*run.records, *direct.records)):
            claimed, bill = sum(row.saved_usd or 0 for row in run.world.ledger.rows()), direct.world.cost()
            assert claimed == pytest.approx(bill - run.world.cost(), abs=0.05 * bill), f"the saving is wrong: of {bill}"


def _row_tells_the_changes(run, row, record, parent_id):
    if not _is_proven(run, record) and row.parent != parent_id:
        return
    assert row.parent, "a proven parent was not found"
    logged = {(change.kind, change.name) for change in row.change_list}
    before, after = _plain(record.parent.wanted), _plain(record.wanted)
    expected = {("tool_added", name) for name in after.keys() - before.keys()}
    expected |= {("tool_removed", name) for name in before.keys() - after.keys()}
    expected |= {("tool_changed", name) for name in after.keys() & before.keys() if after[name] != before[name]}
    if not _is_proven(run, record):  # The names may be another user's.
        expected, logged = ({(kind, "") for kind, _ in changes} for changes in (expected, logged))
    assert expected <= logged, f"a change of tools is not in the ledger: {expected - logged}"
    if record.stated.text != record.parent.stated.text:
        assert any("system" in kind for kind, _ in logged), "a change of the prompt is not in the ledger"


PROMISES = [faithful, append_only, never_worse, private, accounted]
