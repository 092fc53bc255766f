"""`defer = "auto"`: what an application calls often stays loaded."""

from keepwarm.features.defer.listing import LONGEST_LIST, listing
from tests.defer.support import SEARCH, Shopper, call, catalogue, deferred, find_and_call, hits, item


def converse(world, *numbers):
    shopper = Shopper(world, tools=catalogue(90), system="Help.")
    turns = [shopper.turn(*find_and_call(number)) for number in numbers]
    shopper.turn(call(item(numbers[0])))
    return turns[0]


def test_a_small_catalogue_is_left_alone(worlds):
    assert item(1) in Shopper(worlds(defer="auto"), tools=catalogue(10)).turn().seen.offered


def test_favourites_stay_loaded_and_change_seldom_and_never_within_a_conversation(worlds):
    world = worlds(defer="auto")
    early = Shopper(world, tools=catalogue(90), system="Help.")
    early.turn(*find_and_call(1))
    before = early.turn(call(item(1)))
    heads = [tuple(converse(world, 1, 10 + number).seen.offered) for number in range(7)]
    assert [*dict.fromkeys(heads)] == [(SEARCH,), (item(1), SEARCH)]
    after = early.turn(call(item(1)))
    assert hits(after, before)
    assert item(1) in deferred(after)
    world.restart()
    assert tuple(converse(world, 1).seen.offered) == heads[-1]


def test_the_next_day_knows_what_was_called_since(worlds):
    world = worlds(defer="auto")
    for number in (1, 1, 1, 1, 2, 2, 2):
        assert item(2) not in converse(world, number).seen.offered
    world.advance(86400)
    assert [*converse(world, 3).seen.offered] == [item(1), item(2), SEARCH]


def test_the_listing_is_bounded_and_does_not_depend_on_order():
    names = [f"mcp__big__tool{number}" for number in range(5000)] + ["mcp__small__one", "lone"]
    assert listing(names) == listing(names[::-1])
    assert listing(names).endswith("lone, mcp__big__* (5000 tools), mcp__small__one.\n\n")
    unrelated = listing([f"tool{number}" for number in range(10_000)])
    assert len(unrelated) < LONGEST_LIST + 400
    assert unrelated.endswith(" more.\n\n")
