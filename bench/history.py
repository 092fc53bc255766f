"""Emulated cost of clients that edit their history, against sending the same requests directly."""

import tempfile
from pathlib import Path

from tests.support.editors import Editor, blanked, from_a_database, screenshots, window
from tests.support.world import World

MODELS = ("claude-opus-5-6", "claude-sonnet-4-6")
TURNS = 40
# Each is a view of the history, the tool calls in a turn, and where the client puts its markers.
CLIENTS = {
    "a window of 8 turns": (window(8), 1, "top"),
    "the same, text only": (window(8), 0, "top"),
    "a window of 8 turns, the system prompt marked too": (window(8), 1, "system top"),
    "the same, text only ": (window(8), 0, "system top"),
    "all but 3 results blanked": (blanked(3, 1), 1, "top"),
    "all but 3 screenshots removed": (screenshots(3, 1), 1, "top"),
    "keys sorted on each turn": (from_a_database, 1, "top"),
}


def bill(client, model, via="engine", **settings):
    """The dollars spent, and those that the ledger says were saved."""
    view, calls, markers = client
    with tempfile.TemporaryDirectory() as folder, World(Path(folder), via, **settings) as world:
        Editor(world, view, model=model, markers=markers).chat(TURNS, calls)
        return world.cost(), 0 if via == "direct" else sum(row.saved_usd for row in world.ledger.rows())


if __name__ == "__main__":
    worst = 0
    print("| client |", " | ".join(f"{model}, {history}" for model in MODELS for history in ("exact", "patient")), "|")
    for name, client in CLIENTS.items():
        ratios = []
        for model in MODELS:
            direct, _ = bill(client, model, "direct")
            for history in ("exact", "patient"):
                cost, claimed = bill(client, model, history=history)
                ratios.append(f"{cost / direct:.2f}x")
                worst = max(worst, abs(claimed - (direct - cost)) / direct)
        print(f"| {name.strip()} |", " | ".join(ratios), "|", flush=True)
    print(f"The ledger's saving is off by at most {worst:.1%} of the direct bill.")
