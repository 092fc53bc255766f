"""The example of the commonest agent. The SDK raises on any 400, so running it shows that none reaches its code."""

import runpy
from pathlib import Path


def test_the_example_agent_costs_at_most_two_fifths(capsys):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "support_agent.py"))
    assert 0 < example["warm"] <= 0.4 * example["direct"]
    assert "(emulated)" in capsys.readouterr().out
