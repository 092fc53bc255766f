import re
from pathlib import Path

import keepwarm.emulator


def test_the_emulator_shares_no_code_with_the_reconciler():
    package = Path(keepwarm.emulator.__file__).parent
    shared = ("prompt", "cache", "context_edits")
    sources = [*package.glob("*.py"), *(package.parent / "api" / f"{name}.py" for name in shared)]
    imported = {name for path in sources for name in re.findall(r"keepwarm\.api\.?(\w*)", path.read_text())}
    assert "prompt" in imported
    assert imported <= {"prompt", "cache", "profiles", "usage", "limits", "tokens", "context_edits"}
