"""Costs of whole fleets and of edited histories, each held against a direct bill and a hand-written one."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, pairwise

import pytest

from keepwarm.cost import decision
from keepwarm.emulator import Emulator, Reply
from keepwarm.engine import Call
from keepwarm.engine import plan as stage
from keepwarm.store import prefixes
from tests.support.paused import Paused
from tests.support.scenarios import BOUNDARY
from tests.support.workloads import (
    CATALOGUE,
    FLEETS,
    HISTORIES,
    Site,
    conversations,
    generate,
    manual,
    marked,
    price_of_learning,
    run,
    says,
    with_marker,
)
from tests.support.world import MARK, OPUS, Agent, World, blocks, prose, text, tool

SONNET = "claude-sonnet-4-6"


def bills(workload, model=OPUS, replicas=1, **options):
    """The direct bill and keepwarm's, whose reported saving must be true."""
    direct, kept = run(workload, model, 0, **options).cost, run(workload, model, replicas, **options)
    assert kept.reported_saving == pytest.approx(direct - kept.cost, abs=0.05 * direct)
    return direct, kept.cost


@pytest.mark.parametrize(
    ("name", "most"),
    [("all gain the same 60 tools", 1.3), ("all gain the same manual", 1.2), ("a router narrows 150 tools to 3", 1.02)],
)
def test_a_change_that_everybody_makes_is_written_once(name, most):
    direct, kept = bills(FLEETS[name], replicas=3, size=16)
    assert kept <= most * direct


@pytest.mark.parametrize("model", [OPUS, SONNET])
@pytest.mark.parametrize("name", ["unmarked one-shot calls", "a name ends the prompt", "two unmarked requests each"])
def test_what_can_be_shared_is(name, model):
    _, kept = bills(FLEETS[name], model, 3, size=30, reversible=False)
    assert kept <= 1.3 * run(FLEETS[name], model, by_hand=True, size=30).cost


def test_conversations_of_two_requests_that_run_together_pay_for_few_writes():
    def workload(site):
        replies = [site.ask(manual(n, 20), [says(n)]) for n in range(40)]
        for n, reply in enumerate(replies):
            site.ask(manual(n, 20), [says(n), reply, says((n, 2))])

    direct, kept = bills(workload)
    assert kept <= 1.02 * direct


@pytest.mark.parametrize("name", [name for name in HISTORIES if name != "retrieval that is not declared"])
def test_an_edited_history_costs_about_what_the_best_markers_would(name):
    _, kept = bills(HISTORIES[name])
    assert kept <= 1.15 * run(HISTORIES[name], by_hand=True).cost


@pytest.mark.parametrize(
    "name", ["all gain the same manual", "unmarked one-shot calls", "a reminder leads the last message"]
)
def test_observing_reports_what_keepwarm_would_save_and_changes_nothing(name):
    workload = (FLEETS | HISTORIES)[name]
    direct, kept = bills(workload, size=12)
    observed = run(workload, observe=True, size=12)
    assert observed.cost == pytest.approx(direct, rel=0.005)
    assert observed.reported_saving == pytest.approx(direct - kept, abs=0.05 * direct)


@pytest.mark.parametrize("seed", range(1000, 1012))
def test_a_generated_fleet_costs_no_more_than_direct_and_reports_its_true_saving(seed):
    workload = generate(seed, most_lines=1500)
    with Site(replicas=0) as site:
        workload(site)
        learning = price_of_learning(site)
    direct, kept = bills(workload, replicas=2)
    assert kept <= 1.02 * direct + learning


@pytest.mark.parametrize("seed", [126, 254])
def test_a_warm_shared_head_is_not_rewritten_for_an_hour_that_the_fleet_cannot_afford(seed):
    with Site(replicas=0) as site:
        generate(seed)(site)
        direct, learning = site.bill().cost, price_of_learning(site)
    assert run(generate(seed)).cost <= 1.02 * direct + learning


@pytest.mark.parametrize("seed", [220, 310])
def test_observing_learns_the_lifetimes_that_running_would(seed):
    workload = generate(seed, most_lines=1500)
    direct, kept = bills(workload)
    assert run(workload, observe=True).reported_saving == pytest.approx(direct - kept, abs=0.05 * direct)


def test_tools_that_everybody_gains_are_written_once_though_each_has_a_prompt_of_their_own():
    def workload(site):
        for n in range(20):
            history = [says(n)]
            for count in (8, 24):
                tools = [*CATALOGUE[: count - 1], CATALOGUE[count - 1] | {"cache_control": MARK}]
                history += [site.ask(marked(manual(n, 20)), with_marker(history, -1), tools, user=n), says((n, count))]
                site.wait(5)

    direct, kept = bills(workload)
    assert kept < 1.15 * direct


def test_a_users_own_prompt_is_split_before_an_ending_that_keeps_changing():
    def workload(site):
        for n in range(10):
            history = [says(n)]
            for turn in range(3):
                system = f"{manual(n, 60)}\nCurrent time: 10:0{turn}"
                history += [site.ask(system, history, user=n), says((n, turn))]
                assert "".join(block["text"] for block in blocks({"content": site.last.wire["system"]})) == system
                site.wait(5)

    direct, kept = bills(workload, SONNET)
    assert kept < 0.65 * direct


def test_one_shot_calls_keep_the_large_head_that_they_share():
    def workload(site):
        for n in range(30):
            site.ask(marked(manual("app", 80)), [says(n)], CATALOGUE[:3])
            assert bool(site.last.usage.read) == bool(n)
            site.wait(200)

    run(workload)


def test_workers_with_stores_of_their_own_come_to_read_each_others_entries(tmp_path):
    emulator = Emulator()
    with World(tmp_path / "a", emulator=emulator) as a, World(tmp_path / "b", emulator=emulator) as b:
        for world in (a, b):
            Agent(world, thinking=False).turn()
        a.advance(400)
        b.now = a.now
        agent = Agent(a, thinking=False)
        agent.messages = [says("another task")]
        before = agent.turn()
        for agent.world in (b, a, b, b, a):
            result = agent.turn()
            assert result.hits(before)
            before = result


def test_a_loss_is_reported_as_one():
    def workload(site):
        site.ask(manual("app", 40), [says(0)])

    direct, kept = run(workload, replicas=0), run(workload)
    assert kept.reported_saving == pytest.approx(direct.cost - kept.cost, rel=0.05) and kept.reported_saving < 0


def test_a_split_prompt_keeps_every_character_and_quotes_nobody_else():
    with Site(reversible=False) as site:
        for name in ("Ada", "Bo", "Cy"):
            system = f"{manual('app', 40)}\nThe customer is {name}.\n"
            site.ask(system, [says(name)], user=name)
            assert "".join(block["text"] for block in blocks({"content": site.last.wire["system"]})) == system
        assert site.last.usage.read and "Bo" not in f"{site.last.seen.raw} {site.last.headers}"


def test_another_account_shares_nothing(world):
    def writes_its_question(key):
        return world.post({"model": OPUS, "max_tokens": 9, "messages": [says("question", 3000)]}, key).usage.written > 0

    assert [writes_its_question(key) for key in ("one", "other", "one")] == [False, False, True]


def test_a_window_is_one_conversation():
    with Site() as site:
        HISTORIES["a window of 8 turns"](site)
        assert len({row.conversation for row in site.worlds[0].ledger.rows()}) == 1


def test_an_applications_later_conversations_know_where_it_edits():
    with Site() as site:
        for name in ("first", "second", "third", "fourth", "fifth"):
            history, written = [says(name, 2000)], []
            for turn in range(7):
                note = text(f"<reminder>{turn}</reminder>")
                sent = [*history[:-1], {"role": "user", "content": [note, text(history[-1]["content"])]}]
                history += [site.ask(manual("app", 20), sent, cache_control=MARK), says((name, turn))]
                written.append(site.last.usage.written)
    assert written[0] < 100 and sum(written) <= site.last.usage.cached


def test_retrieved_text_neither_piles_up_nor_stays_visible():
    with Site() as site:
        HISTORIES["retrieval after the boundary line"](site)
        wire = site.last.wire
    lasting = [m for m in wire["messages"][:-1] if m.get("clear_at") != "next_user_message"]
    assert json.dumps([wire["system"], lasting]).count("passage-") == 1 and "passage-39" in str(wire["messages"][-1])


def test_a_large_part_is_restated_through_a_turns_tool_calls_and_lasts_once_it_has_settled(world):
    agent, found = Agent(world, metadata={"user_id": "ada"}), prose("found", 600)
    rules, agent.system = agent.system, f"{agent.system}\n{BOUNDARY}\nnothing yet"
    results = [agent.turn(text("Hello."))]
    agent.system = f"{rules}\n{BOUNDARY}\n{found}"
    results += [agent.turn(), agent.turn(text("Done.")), agent.turn(text("Done.")), agent.turn(text("Done."))]
    assert [[bool(m.get("clear_at")) for m in r.inserted] for r in results[1:]] == [
        [True],
        [True, True],
        [True, True, False],
        [True, True, False],
    ]
    assert all(found in result.said and len(result.attempts) == 1 for result in results[1:])


def test_markers_keep_forbids_moving_and_dropping(worlds):
    with Site(markers="keep") as site:
        HISTORIES["four markers that never move"](site)
        assert site.last.wire == site.last.sent
    with Site(markers="keep") as site, pytest.raises(AssertionError, match="maximum of 4"):
        HISTORIES["markers that are never taken off"](site)


def test_a_fifth_marker_inside_a_tool_result_is_dropped(agent):
    for turn in range(6):
        assert len(agent.turn(content=[text(prose(turn, 50), cache_control=MARK)]).attempts) == 1


def test_the_action_and_the_ledger_say_when_a_marker_was_added(world):
    agent = Agent(world, tools=0, markers="")
    agent.turn(text("Hello."))
    result, row = agent.turn(text("Sure.")), [*world.ledger.rows()][-1]
    assert (result.action, row.action, [change.kind for change in row.change_list]) == ("marked", "marked", ["markers"])


def test_planning_reads_the_store_only_to_take_its_snapshot(world, agent, monkeypatch):
    def without_the_store(plan):
        def call(*arguments):
            with monkeypatch.context() as patched:
                patched.setattr(type(world.ledger.database), "_lend", None)
                calls.append(plan.__name__)
                return plan(*arguments)

        return call

    calls = []
    for name in ("survey", "decide", "plan_of"):
        monkeypatch.setattr(stage, name, without_the_store(getattr(stage, name)))
    agent.turn()
    agent.tools.append(tool("x"))
    assert agent.turn().action == "carried" and len(calls) == 6


def test_a_request_that_only_adds_a_turn_prices_no_markers(agent, monkeypatch):
    before = agent.turn()
    monkeypatch.setattr(decision, "choose_markers", None)
    assert agent.turn().hits(before)


def test_losing_the_map_costs_only_money(world, agent):
    agent.turn()
    agent.tools.append(tool("x"))
    before = agent.turn()
    prefixes.sweep(world.ledger.database, world.now + 10_000)
    assert world.ledger.database.rows("SELECT COUNT(*) FROM prefixes") == [(0,)]
    assert agent.turn().hits(before)


@pytest.mark.parametrize(
    ("model", "settings"), [(OPUS, {"stale_thinking": "strip"}), ("claude-sonnet-4-5-20250929", {})]
)
def test_thinking_that_is_not_in_the_prompt_is_not_in_the_saving(worlds, model, settings):
    """keepwarm strips it after each edit, and an older model drops it whenever the user speaks."""

    def bill(world):
        agent = Agent(world, system=manual("app", 40), model=model, thinking=False)
        for turn in range(12):
            if turn % 4 == 3:
                agent.messages[0] = says(turn)
                if world.via == "direct" and settings:
                    agent.drop_thinking()
            agent.turn({"type": "thinking", "thinking": prose(turn, 800)}, text(prose(turn, 20)))
        return world.cost()

    direct, world = bill(worlds(via="direct")), worlds(**settings)
    saved = direct - bill(world)
    assert sum(row.saved_usd for row in world.ledger.rows()) == pytest.approx(saved, abs=0.05 * direct)


@pytest.mark.parametrize("thinking", [False, True])
def test_a_lost_store_claims_nothing_for_what_was_cached_anyway(worlds, thinking):
    before = worlds()
    after, agents = worlds(emulator=before.emulator), [Agent(before, thinking=thinking) for _ in range(4)]
    for n, agent in enumerate(agents):
        agent.messages = [says(n)]
        agent.turn()
        agent.world = after
    for agent in agents:
        agent.turn()
    assert sum(row.saved_usd for row in after.ledger.rows()) < 0.01 * before.cost()


@pytest.mark.parametrize(("is_shared", "most"), [(False, 1.06), (True, 0.25)])
def test_the_part_before_a_boundary_line_is_written_only_while_it_may_be_read(is_shared, most):
    def workload(site):
        for n in range(30):
            site.ask(f"{manual('app' if is_shared else n, 30)}\n{BOUNDARY}\nCall {n}.", [says(n, 5)])
            site.wait(150)

    direct, kept = bills(workload)
    assert kept <= most * direct


def fan_out(world, keys=("key",) * 6, lines=130, **fields):
    def ask(n):
        body = {"model": OPUS, "max_tokens": 9, "system": marked(manual("job", lines)), "messages": [says(n)], **fields}
        headers = {"x-api-key": keys[n], "anthropic-version": "2023-06-01"}
        return world.send("/v1/messages", headers, json.dumps(body).encode())[0]

    with ThreadPoolExecutor(len(keys)) as workers:
        return [*workers.map(ask, range(len(keys)))]


def writes(world):
    return sum(bool(entry.usage and entry.usage.written) for entry in world.emulator.requests)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("via", ["gateway", "middleware"])
def test_a_cold_fan_out_writes_once(worlds, via, stream):
    world = worlds(via=via, emulator=Emulator(latency_seconds=0.2), fan_out_wait_seconds=30)
    assert fan_out(world, stream=stream) == [200] * 6 and writes(world) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_fan_out_writes_each_of_its_documents_once(worlds, stream):
    def ask(n):
        body = {"model": OPUS, "max_tokens": 9, "system": marked(manual("job", 130)), "stream": stream}
        body["messages"] = asking(*marked(manual(n % 2, 130)), f"Job {n}.")
        return world.send(
            "/v1/messages", {"x-api-key": "k", "anthropic-version": "2023-06-01"}, json.dumps(body).encode()
        )[0]

    world = worlds(emulator=Emulator(latency_seconds=0.2), fan_out_wait_seconds=30)
    with ThreadPoolExecutor(8) as workers:
        assert [*workers.map(ask, range(8))] == [200] * 8
    assert writes(world) == 2


@pytest.mark.parametrize(("seconds_to_begin", "levels"), [(1, 2), (2, 1), (4, 0)])
def test_an_observed_fan_out_claims_only_the_levels_that_it_could_have_waited_for(worlds, seconds_to_begin, levels):
    def started(n):
        body = {"model": OPUS, "max_tokens": 9, "system": marked(manual("job", 130))}
        body["messages"] = asking(*marked(manual(n % 2, 130)), f"Job {n}.")
        return Paused(world.engine, Call(json.dumps(body).encode(), headers, world.settings.upstream, "anthropic"))

    world, headers = worlds(observe=True), {"x-api-key": "k", "anthropic-version": "2023-06-01"}
    requests = [started(n) for n in range(4)]
    replies = [Emulator().handle("POST", "/v1/messages", headers, each.body).body for each in requests]
    world.advance(seconds_to_begin)
    for request, reply in zip(requests, replies, strict=True):
        request.answer(200, reply)
    last = requests[-1].row
    assert last.tried_read_tokens / last.usage.prompt == pytest.approx(levels / 2, abs=0.05)


@pytest.mark.parametrize("markers", ["top", "top 1h"])
def test_a_stream_does_not_take_its_own_write_for_a_read(worlds, markers):
    def saved(stream):
        world = worlds(via="middleware")
        agent = Agent(world, markers=markers, thinking=False, tools=0, stream=stream, key=str(stream))
        for turn in range(3):
            headers = {"x-api-key": agent.key, "anthropic-version": "2023-06-01"}
            assert world.send("/v1/messages", headers, json.dumps(agent.request()).encode())[0] == 200
            agent.messages += [{"role": "assistant", "content": "This is an emulated reply."}, says(turn, 200)]
        return sum(row.saved_usd for row in world.ledger.rows())

    assert saved(stream=True) == saved(stream=False) == 0


@pytest.mark.parametrize(("stream", "count"), [(True, 1), (False, 2)])
def test_unstreamed_calls_do_not_wait_for_a_small_saving(worlds, stream, count):
    world = worlds(emulator=Emulator(latency_seconds=0.5), fan_out_wait_seconds=30)
    assert fan_out(world, ("key",) * 2, lines=60, stream=stream) == [200] * 2 and writes(world) == count


def test_a_fan_out_does_not_wait_for_a_request_that_failed(worlds):
    world = worlds(emulator=Emulator(latency_seconds=0.1), fan_out_wait_seconds=60)
    world.emulator.script(Reply.error(529, "Overloaded"))
    began = time.monotonic()
    assert sorted(fan_out(world)) == [200] * 5 + [529] and writes(world) == 1
    assert time.monotonic() - began < 50


@pytest.mark.parametrize(("keys", "wait"), [(("one", "other"), 60), (("key", "key"), 0.05), (("key", "key"), 0)])
def test_nor_for_another_account_or_longer_than_the_setting(worlds, keys, wait):
    world, together = worlds(fan_out_wait_seconds=wait), threading.Barrier(2, timeout=20)
    handle = world.emulator.handle

    def when_both_have_come(*request):
        together.wait()
        return handle(*request)

    world.emulator.handle = when_both_have_come
    assert fan_out(world, keys) == [200, 200]


@pytest.mark.parametrize("uses", [1, 2])
def test_a_marked_prompt_is_written_only_if_such_prompts_come_again(uses):
    def workload(site):
        for n in range(40):
            for use in range(uses):
                site.ask(marked(manual(n, 40)), [says((n, use))])
                site.wait(30)

    direct, kept = bills(workload)
    assert kept < (0.92 if uses == 1 else 1.001) * direct


def test_a_head_that_is_too_short_to_cache_says_nothing_of_the_hour(caplog):
    def workload(site):
        for n in range(8):
            site.ask(f"{manual('app', 15)}\n{manual(n, 12)}", [says(n)], cache_control=MARK)
            site.wait(900)

    run(workload, SONNET)
    assert "does not honour" not in caplog.text


def asking(*parts):
    return [{"role": "user", "content": [text(part) if isinstance(part, str) else part for part in parts]}]


@pytest.mark.parametrize("questions", [2, 10])
def test_a_marked_document_that_other_one_shot_calls_read_keeps_its_marker(questions):
    def workload(site):
        for n in range(40):
            site.ask("Read.", asking(*marked(manual(n // questions, 40)), f"Question {n}.", "Answer in JSON."))
            site.wait(40)

    direct, kept = bills(workload)
    assert kept <= 1.001 * direct


@pytest.mark.parametrize("large_ones_go_on", [True, False])
def test_many_small_requests_do_not_decide_for_a_few_large_ones(large_ones_go_on):
    every, fields = (15, {"cache_control": MARK}) if large_ones_go_on else (4, {})

    def workload(site):
        for n in range(45):
            is_large = n % every == every - 1
            history = [says(n, 12_000 if is_large else 5)]
            for turn in range(3 if is_large == large_ones_go_on else 1):
                history += [site.ask(marked(manual("app", 20)), history, user=n, **fields), says((n, turn), 5)]
                site.wait(40)

    direct, kept = bills(workload)
    assert kept <= 1.02 * direct


def test_a_document_is_shared_though_several_blocks_follow_it():
    def workload(site):
        for n in range(20):
            site.ask("Read.", asking(manual("document", 80), *(f"Passage {n}.{part}" for part in range(8))))

    direct, kept = bills(workload)
    assert kept < 0.3 * direct


def test_a_prompt_of_several_levels_is_shared_at_each():
    with Site() as site:
        for n in range(40):
            levels = [manual("all", 20), manual(("product", n % 2), 30), manual(("tenant", n % 4), 30)]
            site.ask("\n".join([*levels, f"Customer: {n}"]), [says(n)], user=n)
            assert n < 20 or site.last.usage.read > 0.95 * site.last.usage.prompt


@pytest.mark.parametrize("model", [OPUS, SONNET])
def test_a_manual_that_everybody_gains_before_their_name_is_shared(model):
    def workload(site):
        conversations(site, 2, lambda n, turn: (f"{manual('app', 40)}\n{manual('more', 120 * turn)}\nFor {n}.", ()))

    direct, kept = bills(workload, model, size=20)
    assert kept < 0.4 * direct


def test_once_changes_have_spread_the_next_is_written_for_all_at_its_second_sighting():
    def workload(site):
        conversations(site, 5, lambda n, turn: (manual("app", 40), CATALOGUE[: 3 + 12 * turn]), together=True)

    direct, kept = bills(workload, size=16)
    assert kept < 1.13 * direct


def test_prompts_that_come_just_twice_soon_stop_being_written():
    def workload(site):
        for n in range(120):
            site.ask(manual(n // 2, 30), [says(n)])
            site.wait(60)

    direct, kept = bills(workload)
    assert kept < 1.04 * direct


def test_a_retry_is_not_a_second_sighting(world):
    request = {"model": OPUS, "max_tokens": 9, "messages": [says("unique", 3000)]}
    world.emulator.script(Reply.error(529, "Overloaded"))
    assert world.post(request).status == 529
    assert [world.post(request).usage.written > 0 for _ in range(2)] == [False, True]


def test_examples_are_shared_though_a_message_of_many_blocks_follows_them():
    examples = [each for n in range(6) for each in (says(n, 600), {"role": "assistant", "content": f"Label {n}."})]

    def workload(site):
        for n in range(20):
            site.ask("Label.", [*examples, *asking(*(f"Passage {n}.{part}" for part in range(9)))])

    direct, kept = bills(workload)
    assert kept < 0.3 * direct


def test_one_shot_calls_do_not_cost_a_chat_the_marker_that_covers_its_own_prompt():
    def workload(site):
        for n in range(8):
            for call in range(5):
                site.ask(marked(manual("batch", 20)), [says((n, call), 1500)])
                site.wait(20)
            history = [says(n, 20)]
            for turn in range(3 if n > 3 else 0):
                history += [site.ask(manual(n, 200), history, user=n, cache_control=MARK), says((n, turn), 20)]

    direct, kept = bills(workload)
    assert kept <= 1.02 * direct


def test_short_chats_learn_a_reminder_from_each_other():
    def workload(site):
        for n in range(24):
            reply = site.ask("Review.", asking(manual(n, 60), "Be brief."), user=n)
            site.ask("Review.", [*asking(manual(n, 60)), reply, *asking("And then?", "Be brief.")], user=n)
            site.wait(20)

    direct, kept = bills(workload)
    assert kept < 0.8 * direct


def test_small_chats_that_edit_do_not_cost_large_ones_their_marker():
    def workload(site):
        for n in range(50):
            first = says(n, 8000 if n % 5 == 0 and n else 100)
            reply = site.ask(marked(manual("app", 20)), [first], user=n, cache_control=MARK)
            again = says((n, "edited"), 100) if n % 5 else first
            site.ask(marked(manual("app", 20)), [again, reply, says((n, 2))], user=n, cache_control=MARK)

    direct, kept = bills(workload)
    assert kept <= 1.15 * direct  # The first large one is lost, before any has shown that it makes no edit.


def test_one_lost_write_does_not_stop_the_writes_that_pay():
    def workload(site):
        history = [says("paste", 40_000)]
        site.ask("Read.", [*history, site.ask("Read.", history), says("thanks")])
        site.wait(600)
        for n in range(6):
            history = [says(n, 1000)]
            for turn in range(4):
                history += [site.ask(manual(n, 20), history, user=n), says((n, turn))]
        assert site.last.usage.read

    run(workload)


def test_unmarked_one_shot_calls_do_not_cost_marked_chats_their_marker():
    def workload(site):
        for n in range(14):
            site.ask(marked(manual("app", 20)), [says((n, "document"), 20_000)])
            history = [says(n, 1000)]
            for turn in range(2):
                history += [site.ask(marked(manual("app", 20)), history, cache_control=MARK), says((n, turn))]
            site.wait(200)

    direct, kept = bills(workload)
    assert kept <= 1.005 * direct


def test_a_window_with_pauses_is_not_written_for_an_hour_that_an_edit_will_waste():
    def workload(site):
        pauses, histories = random.Random(1), {n: [] for n in range(30)}
        times = [(n * 200 + at, n) for n in histories for at in accumulate(pauses.uniform(170, 390) for _ in range(7))]
        for (before, _), (now, n) in pairwise([(0, 0), *sorted(times)]):
            site.wait(now - before)
            system = [text(manual(n, 18), cache_control=MARK | {"ttl": "1h"})]
            histories[n].append(says((n, now), 500))
            histories[n].append(site.ask(system, histories[n][-5:], user=n))

    direct, kept = bills(workload)
    assert kept <= 1.02 * direct
