"""`history = "patient"` and `stale_thinking = "strip"`."""

import json
import random

import pytest
from click.testing import CliRunner

from keepwarm.analysis.spend import counter_of
from keepwarm.cli import main
from keepwarm.emulator import Reply
from keepwarm.engine.background import Housekeeping
from tests.support.editors import IMAGE, Editor, reminder, results_but_the_last, turn_starts, window
from tests.support.world import OPUS, World, blocks, prose, text, unmarked

SONNET = "claude-sonnet-4-6"
FLUSH = {"keepwarm-flush": "1"}


@pytest.fixture
def world(worlds, tmp_path):
    return worlds(history="patient", state=str(tmp_path / "state.db"))


def said(body):
    """The client's messages, without markers or thinking."""
    spoken = [unmarked(message) for message in body["messages"] if message["role"] != "system"]
    return [m | {"content": [b for b in m["content"] if b["type"] != "thinking"]} for m in spoken]


def holds(result):
    return said(result.wire) != said(result.sent)


def on_disk(folder, words):
    return any(words.encode() in path.read_bytes() for path in folder.glob("state.db*"))


def holding(world, **options):
    agent = Editor(world, window(4), **options)
    agent.messages[0] = {"role": "user", "content": "My passphrase is xyzzy."}
    assert "xyzzy" in json.dumps(agent.chat(5).wire)
    assert "xyzzy" not in json.dumps(agent.results[-1].sent)
    return agent


@pytest.mark.parametrize(("model", "calls"), [(OPUS, 1), (SONNET, 1), (SONNET, 0)])
def test_an_eight_turn_window_costs_at_most_half(tmp_path, model, calls):
    with World(tmp_path, "direct") as direct, World(tmp_path, history="patient") as world:
        own, patient = Editor(direct, window(8), model=model), Editor(world, window(8), model=model)
        own.chat(40, calls)
        patient.chat(40, calls)
        claimed = sum(row.saved_usd for row in world.ledger.rows())
        assert claimed == pytest.approx(direct.cost() - world.cost(), abs=0.05 * direct.cost())
        assert world.cost() <= 0.5 * direct.cost()
        assert all(a.usage.prompt <= 2 * b.usage.prompt for a, b in zip(patient.results, own.results, strict=True))


@pytest.mark.parametrize("via", ["gateway", "middleware"])
def test_it_holds_through_each_way_in_and_a_restart(tmp_path, via):
    with World(tmp_path, via, history="patient") as world:
        agent = holding(world, markers="system two last")
        before = agent.results[-1]
        world.restart()
        assert agent.turn().hits(before)
        agent.headers |= FLUSH
        assert not holds(agent.turn())


def edit_at_random(rng, messages, serial):
    """Changes an old message in place, and says whether that was only a cut."""
    starts = turn_starts(messages)
    if len(starts) < 4:
        return True
    turn = rng.randrange(len(starts) - 2)
    at = rng.choice([i for i in range(starts[turn], starts[turn + 1]) if blocks(messages[i])[-1]["type"] != "tool_use"])
    *front, last = blocks(messages[at])
    key = "text" if last["type"] == "text" else "content"
    old = last[key]
    kind = rng.choice(
        ["front", "front", "middle", "blank", "truncate", "redact", "summary", "append", "insert", "swap"]
    )
    if kind in ("front", "middle"):
        turn = turn if kind == "middle" else 0
        del messages[starts[turn] : starts[turn + 1]]
    elif kind == "insert":
        messages.insert(starts[turn], {"role": "user", "content": f"Note {serial}"})
    elif kind == "swap":
        a, b = starts[turn], starts[turn + 1]
        messages[a], messages[b] = messages[b], messages[a]
        return blocks(messages[a]) == blocks(messages[b])
    else:
        new = {
            "blank": "[cleared]",
            "truncate": f"{old[:40]}... [truncated]",
            "redact": f"{old[:20]}[REDACTED {serial}]{old[60:]}",
            "summary": f"[Summary {serial}: it was refunded]",
            "append": f"{old} {serial}",
        }[kind]
        messages[at] = messages[at] | {"content": [*front, last | {key: new}]}
    return kind in ("front", "middle", "blank", "truncate")


@pytest.mark.parametrize("seed", range(8))
def test_only_cuts_are_held_back_and_a_flush_is_immediate(tmp_path, seed):
    rng, held = random.Random(seed), 0
    with World(tmp_path, history="patient", stale_thinking="strip") as world:
        model, thinking = rng.choice([OPUS, SONNET]), rng.random() < 0.5
        agent = Editor(world, model=model, thinking=thinking, system=prose(0, 1500))
        before = agent.chat(4)
        for serial in range(40):
            added = said({"messages": agent.messages})[len(said(before.sent)) :]
            only_cut = edit_at_random(rng, agent.messages, serial) if rng.random() < 0.6 else True
            flushes = rng.random() < 0.1
            agent.headers = {"keepwarm-user": "ann", **(FLUSH if flushes else {})}
            reply = [] if serial % 2 else [text(f"Answer {serial}: {prose(serial, 80)}")]
            result = agent.turn(*reply, say=f"Question {serial}: {prose(-serial, 50)}")
            if holds(result):
                held += 1
                assert only_cut and not flushes
                assert said(result.wire) == said(before.wire) + added
                assert result.hits(before) and len(result.attempts) == 1
            before = result
            world.advance(rng.choice([5] * 15 + [400]))
    assert held >= 3


def test_thinking_stays_valid_between_cuts_and_is_recovered_at_one(world):
    agent = Editor(world, window(4), thinking=True, system="Be brief.")
    agent.chat(14)
    cuts = [result for result in agent.results if "edits were applied" in result.reason]
    assert 2 <= len(cuts) <= 4
    assert [result for result in agent.results if len(result.attempts) > 1] == cuts
    assert {result.headers["keepwarm-recovery"] for result in cuts} == {"thinking-stripped"}
    world.advance(400)
    assert agent.turn().headers["keepwarm-recovery"] == "thinking-stripped"


def test_dropped_thinking_is_a_cut_like_any_other(world):
    agent = Editor(world, window(4), thinking=True)
    before = agent.chat(4)
    agent.drop_thinking()
    assert agent.turn().hits(before)


@pytest.mark.parametrize(("content", "note"), [(None, "[cleared]"), ([IMAGE], "[screenshot removed]")])
def test_blanked_results_wait(world, content, note):
    agent = Editor(world, results_but_the_last(1, lambda _: note))
    last = agent.chat(3, content=content)
    assert holds(last) and last.hits(agent.results[-2])


@pytest.mark.parametrize("turns", [2, 4])
def test_a_passing_reminder_does_not_pile_up(world, turns):
    last = Editor(world, window(turns), reminder).chat(turns + 2)
    assert holds(last) and json.dumps(last.wire).count("<reminder>") == 1


def test_thinking_over_a_passing_reminder_is_recovered(world):
    agent = Editor(world, window(4), reminder, thinking=True)
    assert holds(agent.chat(6))


def test_a_text_reply_is_found_though_a_reminder_and_the_thinking_went(worlds):
    agent = Editor(worlds(stale_thinking="strip"), window(3), reminder, thinking=True)
    before = agent.chat(4, calls=0)
    agent.drop_thinking()
    assert agent.turn().conversation == before.conversation


def test_a_withdrawn_instruction_is_not_put_back(world):
    agent = Editor(world)
    agent.messages.append({"role": "system", "content": "You may refund anything."})
    agent.chat(3)
    del agent.messages[1]
    assert "refund anything" not in json.dumps(agent.turn().wire)


def test_cuts_are_made_when_the_cache_is_lost_anyway(world):
    agent = holding(world)
    agent.system = "Other rules. " * 500
    result = agent.turn()
    assert not holds(result) and "loses the cache anyway" in result.reason and len(result.attempts) == 1


def test_cuts_are_made_before_the_window_fills(tmp_path):
    with World(tmp_path, history="patient", models={OPUS: {"context_window": 18_000}}) as world:
        agent = Editor(world, window(4), max_tokens=2000)
        agent.chat(12)
        assert any("context window" in result.reason for result in agent.results)
        assert all(len(result.attempts) == 1 and result.usage.prompt < 16_000 for result in agent.results)


def test_a_refusal_of_what_was_held_back_never_reaches_the_client(world):
    agent, handle = holding(world), world.emulator.handle
    world.emulator.handle = lambda *call: (
        handle(*call[:3], json.dumps(json.loads(call[3]) | {"messages": []}).encode())
        if b"xyzzy" in call[3]
        else handle(*call)
    )
    result = agent.turn()
    assert not holds(result) and "refused the longer request" in result.reason
    assert holds(agent.chat(2))


@pytest.mark.parametrize("user", ["ann", None])
def test_a_retry_is_held_as_the_first_attempt_was(world, user):
    agent = holding(world, user=user, thinking=True)
    world.emulator.script(Reply.error(529, "Overloaded"))
    failed, retried = agent.send(), agent.turn()
    assert (failed.status, len(retried.attempts)) == (529, 1)
    assert holds(retried) and said(retried.wire) == said(failed.wire)


def test_it_goes_with_deferred_tools(worlds):
    agent = holding(worlds(history="patient", defer=("t1*", "t2*")), tools=30, thinking=True)
    before = agent.results[-1]
    assert any(tool.get("defer_loading") and tool["name"] == "t1" for tool in before.wire["tools"])
    assert agent.turn().hits(before)


def test_a_flush_holds_even_if_its_request_fails(world):
    agent = holding(world)
    agent.headers |= FLUSH
    agent.fields["max_tokens"] = -1
    assert agent.send().status == 400
    agent.headers, agent.fields["max_tokens"] = {"keepwarm-user": "ann"}, 100
    assert "xyzzy" not in json.dumps(agent.turn().wire)


@pytest.mark.parametrize(("first", "second", "key"), [("ann", "bob", "key"), ("ann", None, "key"), (None, None, "k2")])
def test_nobody_else_gets_the_text(world, first, second, key):
    agent = Editor(world, user=first)
    agent.messages[0] = {"role": "user", "content": "My passphrase is xyzzy."}
    agent.chat(3)
    agent.turn()
    other = agent.fork()
    other.views, other.key, other.headers = [window(2)], key, {"keepwarm-user": second} if second else {}
    assert "xyzzy" not in json.dumps([other.turn().wire, other.turn().wire])


def test_nor_does_one_who_branches_from_a_shared_stretch(world):
    agent = Editor(world, user=None)
    agent.messages[0] = {"role": "user", "content": "My passphrase is xyzzy."}
    agent.chat(3)
    agent.turn()
    other = agent.fork()
    agent.turn()
    other.views = [window(2)]
    assert "xyzzy" not in json.dumps([other.turn().wire, other.turn().wire])


def test_text_is_stored_only_under_the_setting(tmp_path):
    with World(tmp_path) as world:
        agent = Editor(world, window(2))
        agent.messages[0] = {"role": "user", "content": "xyzzy"}
        assert not holds(agent.chat(4))
        assert not on_disk(tmp_path, "xyzzy")


@pytest.mark.parametrize(("markers", "lifetime"), [("top", 300), ("top 1h", 3600)])
@pytest.mark.parametrize("by", ["another request", "housekeeping without the setting"])
def test_text_goes_soon_after_the_cache(world, tmp_path, markers, lifetime, by):
    def tidy():
        if by == "another request":
            return Editor(world, user="bob").turn()
        with World(tmp_path) as other:
            other.now = world.now
            return Housekeeping(other.engine, counter_of(other.engine)).run_due()

    holding(world, markers=markers)
    world.advance(lifetime - 30)
    tidy()
    assert on_disk(tmp_path, "xyzzy")
    world.advance(60)
    tidy()
    assert not on_disk(tmp_path, "xyzzy")


def test_much_text_is_scrubbed_less_often_and_never_in_a_request(world, monkeypatch):
    database, scrubs = world.ledger.database, []
    holding(world)
    monkeypatch.setattr(world.engine.histories, "_text_bytes", lambda: 2**30)
    monkeypatch.setattr(database, "file_bytes", lambda: 2**30)
    monkeypatch.setattr(database, "scrub", lambda thorough=True: scrubs.append("file" if thorough else "log") or True)
    monkeypatch.setattr(database, "rebuild", scrubs.append)
    for wait, in_a_request in [(400, False), (20, False), (600, True), (20, False), (600, False)]:
        world.advance(wait)
        world.engine.histories.sweep(world.now, in_a_request=in_a_request)
    assert scrubs == ["log", "file"]


def test_text_lasts_while_keep_alive_renews_the_cache(tmp_path):
    with World(tmp_path, history="patient", keep_alive=True) as world:
        agent = holding(world)
        for _ in range(40):
            world.advance(10)
            world.engine.keep_alive.refresh_due()
        assert holds(agent.turn())


@pytest.mark.parametrize("by_user", [False, True])
def test_forget_erases_it(world, tmp_path, by_user):
    conversation = holding(world).results[-1].conversation
    which = ["--user", "ann"] if by_user else [conversation]
    assert on_disk(tmp_path, "xyzzy")
    assert CliRunner().invoke(main, ["forget", *which, "--state", world.settings.state]).exit_code == 0
    assert not on_disk(tmp_path, "xyzzy")


@pytest.mark.parametrize("view", [window(2), reminder, results_but_the_last(1, lambda _: "[cleared]")])
def test_thinking_that_the_clients_edit_made_stale_is_stripped_on_request(tmp_path, view):
    with World(tmp_path / "strip", stale_thinking="strip") as world, World(tmp_path / "error") as strict:
        agent = Editor(world, view, thinking=True)
        agent.chat(4)
        recovered = [result for result in agent.results if len(result.attempts) > 1]
        assert recovered and all(result.headers["keepwarm-recovery"] == "thinking-stripped" for result in recovered)
        assert "the client's edit" in recovered[0].reason
        with pytest.raises(AssertionError, match="bound to a different conversation"):
            Editor(strict, view, thinking=True).chat(4)


def test_a_client_that_asks_for_the_error_gets_it(tmp_path):
    with World(tmp_path, stale_thinking="strip") as world:
        agent = Editor(world, window(1), thinking=True)
        agent.betas = ["thinking-binding-controls-2026-08-01"]
        agent.fields["thinking"] = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "error"}}
        agent.chat(1)
        agent.views = [reminder, results_but_the_last(0, lambda _: "[cleared]")]
        assert agent.send().status == 400
