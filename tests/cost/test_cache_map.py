"""The cache map tells apart the entries that the API does."""

import json

from keepwarm.api.layout import as_sent
from keepwarm.api.markers import MESSAGES, SYSTEM
from keepwarm.api.request import Reader
from keepwarm.cost.cache_map import entry_key
from keepwarm.settings import load_profiles
from tests.support.world import OPUS, prose

LONG_TEXT = "\n".join(prose(line, 40) for line in range(60))


def test_splitting_a_section_changes_its_entries_and_later_ones_but_not_earlier_ones():
    body = {"model": OPUS, "system": LONG_TEXT, "messages": [{"role": "user", "content": LONG_TEXT}]}
    whole = as_sent(Reader().read(json.dumps(body).encode()), load_profiles().get(OPUS))

    def is_another_entry(split_section, at):
        split = whole.with_splits(frozenset({split_section}))
        return entry_key(split, "wire", at) != entry_key(whole, "wire", at)

    assert is_another_entry(SYSTEM, whole.end_of_head)
    assert is_another_entry(SYSTEM, whole.end)
    assert is_another_entry(MESSAGES, whole.end)
    assert not is_another_entry(MESSAGES, whole.end_of_head)
