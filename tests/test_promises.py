"""The five promises over generated fleets, over fleets that chance seldom makes, and proof that the checks can fail."""

import json
from dataclasses import replace
from unittest import mock

import pytest
from msgspec import structs

from keepwarm.api import history
from keepwarm.api.codec import joined
from keepwarm.cost import decision, markers
from keepwarm.lineage import parents
from keepwarm.rewrite import candidates, changes, forms, wire
from keepwarm.rewrite.inputs import Rebase
from keepwarm.rewrite.reasons import Why
from tests.support import promises
from tests.support.fleets import EVERYWHERE, HANDED_ON, ONE_NAME, Fleet, generate, played
from tests.support.prompts import BARE_CLOCKS, LABELLED_CLOCKS, LAYOUTS, LOOK_ALIKES
from tests.support.scenarios import MODELS, User

SEEDS = {"anything": 30, "tools": 16, "text": 24, "sharing": 30, "lost stores": 10, "no change": 6}
STRANGERS = (User(0), User(1))
NAMED = (User(0, "header", "person-0"), User(1, "header", "person-1"))
ONE_USERS_CASES = (User(0, "header", "person-0"), User(1, "header", "person-0"))


def check(fleet, via="engine", chosen=promises.PROMISES):
    with played(fleet, via) as run:
        for promise in chosen:
            promise(run)
        return run.records


def written(*steps, **fields):
    """A step is a name, or (user, name), or (user, name, number). Each comes a minute after the last."""
    full = [(0, step) if isinstance(step, str) else step for step in ("nothing", *steps)]
    return Fleet(tuple((user, step, n[0] if n else 1, 61) for user, step, *n in full), **fields)


@pytest.mark.parametrize("personal", EVERYWHERE)
@pytest.mark.parametrize("users", [STRANGERS, NAMED], ids=["unnamed", "named"])
def test_a_stranger_who_branches_from_a_conversation_inherits_nothing_of_it(users, personal):
    check(written("commit", (1, "borrow"), users=users, personal=(personal,), boundary=True))


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize("personal", ["declared", "system", "birth date", "tool enum"])
@pytest.mark.parametrize("before", ["nothing", "sign in or out"])
def test_a_finished_chat_that_is_handed_on_without_a_name_passes_nothing_on(before, personal, thinking):
    steps = (1, "nothing"), before, "chat", "restart", (1, "hand over"), (1, "chat")
    fleet = written(*steps, users=STRANGERS, personal=(personal,), boundary=True, supersede=True, thinking=thinking)
    check(fleet, chosen=[promises.faithful, promises.private])


@pytest.mark.parametrize("personal", EVERYWHERE)
@pytest.mark.parametrize("shape", [4, 1], ids=["after another question", "after the same question"])
def test_a_stock_reply_passes_nothing_between_two_conversations_of_one_user(personal, shape):
    steps = (0, "stock turn", 0), "short chat", (1, "stock turn", shape)
    fleet = written("chat", "short chat", (1, "stock turn", shape), *steps, users=ONE_USERS_CASES)
    check(
        replace(fleet, personal=(personal,), boundary=True, chatty=True), chosen=[promises.faithful, promises.private]
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("theme", [HANDED_ON, ONE_NAME])
def test_conversations_of_one_identity_stay_private(theme, seed):
    check(generate(seed, theme), chosen=[promises.faithful, promises.private])


@pytest.mark.parametrize("personal", ["declared", "tool enum"])
def test_nor_what_its_owner_had_taken_back(personal):
    """Only the head still holds the canary, and after a restart only the store knows that it was taken back."""
    check(written("sign in or out", "restart", (1, "borrow"), users=NAMED, personal=(personal,), boundary=True))


def test_a_reply_counts_as_continued_though_its_owner_had_to_drop_the_thinking():
    check(written("sign in or out", (1, "borrow"), users=STRANGERS, platform=None, thinking=True, chatty=True))


def test_text_behind_tool_results_does_not_reach_a_model_that_distrusts_it():
    check(written("postscript", (0, "switch model", MODELS.index("claude-sonnet-5-5"))))


@pytest.mark.parametrize("naming", ["", "metadata", "header", "both"])
@pytest.mark.parametrize("personal", ["declared", "tool enum", "birth date"])
def test_a_shared_greeting_or_a_cached_answer_proves_nothing(personal, naming):
    users = (User(0, naming, "person-0"), User(1, naming, "person-1"), User(2, naming, "person-0", "sk-secret-b"))
    steps = (1, "cached answer"), (2, "cached answer"), (1, "start over"), (0, "chat"), (1, "chat"), (2, "borrow", 0)
    check(written(*steps, users=users, personal=(personal,), chatty=True, boundary=True, clock=LABELLED_CLOCKS[2]))


@pytest.mark.parametrize("tools_beyond_twelve", range(5, 9))
def test_the_parents_entry_is_read_at_any_distance_near_the_lookback(tools_beyond_twelve):
    check(written((0, "add many", tools_beyond_twelve), "nothing", markers="tools system last"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_edit_is_never_carried_as_an_excerpt(layout):
    check(written("append", "insert", "new section", "move", layout=layout, thinking=True))


@pytest.mark.parametrize("number", range(len(LOOK_ALIKES)))
def test_a_date_or_number_that_is_no_clock_does_not_stay(number):
    check(written((0, "look-alike", number), clock=LABELLED_CLOCKS[2]))


@pytest.mark.parametrize("clock", [*LABELLED_CLOCKS, *BARE_CLOCKS])
def test_a_clock_is_carried_only_forwards_and_alone(clock):
    check(written("nothing", "next day", "look-alike", "clock back", clock=clock, clock_place="beside", zone_hours=5.5))


def test_an_unchanged_agent_keeps_its_thinking_though_a_new_store_first_met_its_tools_in_another_order():
    check(written((1, "lose store", 0), (0, "fork and change", 17), users=NAMED, thinking=True))


def test_a_tool_that_a_compaction_block_adds_is_removed_even_in_a_paused_turn():
    check(written((0, "add many", 7), "compact", "pause", (0, "remove", 14), "nothing", users=NAMED[:1]))


def test_a_move_to_a_newer_model_keeps_a_pinned_order_of_tools():
    check(written("reorder", (0, "switch model", MODELS.index("claude-opus-5")), model="claude-sonnet-4-6"))


@pytest.mark.parametrize(
    "fleet",
    [
        Fleet(((0, "own add", 22, 1), (0, "defer", 8, 1))),
        Fleet(((0, "nothing", 0, 1), (0, "add many", 20, 1), (0, "add many", 16, 1)), model="claude-sonnet-4-6"),
    ],
    ids=["a first deferred tool after the client's own change", "a head that reads the entry of fewer tools"],
)
def test_the_saving_is_true_where_the_front_of_the_prompt_survives_a_change(fleet):
    check(fleet, chosen=[promises.saving_is_true])


# In these a cached answer follows messages that another user sent too, or a part is turn-scoped for a while.
RARE = [("sharing", seed) for seed in (5039, 5112, 5134, 6015, 6198)]


@pytest.mark.parametrize(
    ("theme", "seed"),
    [*((theme, seed) for theme, count in SEEDS.items() for seed in range(count)), *RARE],
)
def test_a_generated_fleet_keeps_the_promises(theme, seed):
    via = {1: "gateway", 2: "middleware"}.get(seed % 6, "engine")
    unchanged = [promises.costs_only_the_placeholder] if theme == "no change" else []
    check(generate(seed, theme), via, [*promises.PROMISES, *unchanged])


@pytest.mark.parametrize("seed", range(100, 110))
def test_the_promises_hold_where_the_opening_is_not_split_again(seed):
    with mock.patch.multiple(history, KEY_BYTES=32, _UNSETTLED=1, _GROWS_BY=1):
        check(generate(seed, "anything"), chosen=[promises.faithful, promises.append_only])


@pytest.mark.parametrize("between", [(), ((1, "rewind", 18, 20),)], ids=["nothing", "one message"])
def test_a_rebase_onto_a_head_that_is_nearly_all_warm_is_cheaper_by_the_bill_than_carrying(between, monkeypatch):
    def last_action_and_bill():
        with played(fleet) as run:
            return run.records[-1].result.action, run.world.cost()

    events = (0, "retrieve", 0, 20), (1, "nothing", 15, 20), *between, (1, "retrieve", 6, 2)
    users = replace(NAMED[0], signed_in=False), NAMED[1]
    fleet = Fleet(events, users, markers="system", personal=("declared",), boundary=True, volatile=True)
    chosen, bill = last_action_and_bill()
    monkeypatch.setattr(decision, "_why_rebase", lambda *_: None)
    other, other_bill = last_action_and_bill()
    assert (chosen, other) == ("rebased", "carried") and bill < other_bill


def _never_removes(*arguments, carry=forms.carry_tools, **options):
    said = carry(*arguments, **options)
    return replace(said, blocks=[block for block in said.blocks if block["type"] != "tool_removal"])


def _always_rebases(*_):
    raise Rebase(Why.not_prepared())


def _drops_from_carried_text(words, write=wire.body):
    def broken(*arguments):
        body = json.loads(joined(write(*arguments)))
        for message in body["messages"]:
            for block in message["content"] if message["role"] == "system" else ():
                block["text"] = block["text"].replace(words, "")
        return json.dumps(body).encode()

    return broken


def _trusts_any_parent(inputs, parent, wanted, extend=candidates.extend):
    return extend(inputs, structs.replace(parent, trusted=True), wanted)


def _five_markers(*arguments, write=wire.body):
    body = json.loads(joined(write(*arguments)))
    body["system"] = [{"type": "text", "text": f"Rule {n}", "cache_control": {"type": "ephemeral"}} for n in range(5)]
    return json.dumps(body).encode()


ADDITION, COMMIT = written("append", thinking=True), written("commit", boundary=True, users=NAMED)
TICK = written("nothing", clock=LABELLED_CLOCKS[2])
BRANCH = written("nothing", (1, "borrow"), users=STRANGERS, personal=("tool enum",))
HANDOVER = written((1, "nothing"), "chat", (1, "hand over"), users=STRANGERS, personal=("tool enum",), thinking=True)
STOCK = written("chat", "short chat", (1, "stock turn", 1), users=ONE_USERS_CASES, personal=("tool enum",), chatty=True)
# Each is the promise, what its check must say, a fleet, and the function that is replaced.
BREAKS = {
    "removals are not said": ("faithful", "on offer", written("remove"), forms, "carry_tools", _never_removes),
    "a heading is lost": ("faithful", "excerpt", ADDITION, wire, "body", _drops_from_carried_text("**Forbidden**")),
    "a part is cut": ("faithful", "excerpt", COMMIT, wire, "body", _drops_from_carried_text("Never push these:")),
    "a clock is cut": ("faithful", "clock", TICK, wire, "body", _drops_from_carried_text("Current time:")),
    "insertions are forgotten": (
        *("append_only", "not recorded", written("add", "nothing")),
        *(forms, "surviving", lambda *_: ()),
    ),
    "it always rebases": ("append_only", "no cause", written("add"), candidates, "extend", _always_rebases),
    "it always rebases on a clock": ("append_only", "no cause", TICK, candidates, "extend", _always_rebases),
    "it always rebases on new text": ("append_only", "no cause", ADDITION, candidates, "extend", _always_rebases),
    "it always rebases on a part": ("append_only", "no cause", COMMIT, candidates, "extend", _always_rebases),
    "a fifth marker is added": ("never_worse", "refused", written("nothing"), wire, "body", _five_markers),
    "markers are dropped": (
        *("never_worse", "cost more", written(*["nothing"] * 4)),
        *(decision, "choose_markers", lambda *_, **__: markers.Marking([])),
    ),
    "any parent is trusted": ("private", "canary", BRANCH, candidates, "extend", _trusts_any_parent),
    "no handover is suspected": ("private", "canary", HANDOVER, forms, "may_be_handed_on", lambda _: False),
    "a name proves any parent": ("private", "canary", STOCK, parents._Search, "_is_proven_by_name", lambda *_: True),
    "changes are not recorded": ("accounted", "not in the ledger", written("add"), changes, "since", lambda *_: []),
}


@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_reconciler_breaks_its_promise(name, monkeypatch):
    promise, complaint, fleet, owner, attribute, broken = BREAKS[name]
    check(fleet)
    monkeypatch.setattr(owner, attribute, broken)
    with pytest.raises(AssertionError, match=complaint):
        check(fleet, chosen=[getattr(promises, promise)])
