import re
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "says", "hits"),
    [
        ("grant_after_authorisation", r"^\['sign_in'\] .*'read_balance'.*\$1,250", [False, True, True]),
        ("large_mcp_catalogue", "^sent 2 tools.*sent 3 tools.*42 kettles", [False, True, True]),
        ("upgrade_and_rollback", "21 C.*False.*21 F.*True.*21 C.*False.*21 C.*False", [False, True, True, True]),
    ],
)
def test_example(name, says, hits, capsys):
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    output = capsys.readouterr().out
    assert re.search(says, output, re.DOTALL), output
    assert [tokens != "0" for tokens in re.findall(r"read (\d+) tokens", output)] == hits
