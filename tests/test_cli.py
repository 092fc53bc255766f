import re

import pytest
from click.testing import CliRunner

from keepwarm.cli import main


def commands(group=main, path=()):
    for name in group.list_commands(None):
        yield (*path, name)
        if hasattr(command := group.get_command(None, name), "list_commands"):
            yield from commands(command, (*path, name))


@pytest.mark.parametrize("path", [(), *commands()], ids=" ".join)
def test_every_command_has_help_with_an_example(path):
    result = CliRunner().invoke(main, [*path, "--help"])
    assert result.exit_code == 0 and re.search(r"Examples?:", result.output)


def test_version_and_completion():
    assert re.fullmatch(r"keepwarm \d+\.\d+\.\d+\n", CliRunner().invoke(main, ["--version"]).output)
    environment = {"_KEEPWARM_COMPLETE": "bash_complete", "COMP_WORDS": "keepwarm serve --pl", "COMP_CWORD": "2"}
    assert "--platform" in CliRunner().invoke(main, env=environment, prog_name="keepwarm").output


def test_the_demo_keeps_the_cache_through_every_change_and_shares_it_in_a_fleet(caplog):
    output = CliRunner().invoke(main, ["demo"]).output
    direct, kept = map(
        float, re.search(r"Emulated totals: direct \$([\d.]+), with keepwarm \$([\d.]+) ", output).groups()
    )
    assert kept < direct / 2 and re.search(r"6 direct,\s+0\s+with\s+keepwarm", output)
    for event in ("tool added", "tool redefined", "MCP server leaves", "midnight", "memory edited"):
        read_directly, _, _, read_with_keepwarm = re.search(rf"{event}\s+(.*)", output)[1].split()[:4]
        assert read_directly == "0" != read_with_keepwarm
    shares = re.findall(r"([\d.]+)x$", output.split("A fleet on one key")[1], re.MULTILINE)
    assert len(shares) == 3 and all(float(share) < 0.5 for share in shares)
    assert "deleted or replaced" not in caplog.text
