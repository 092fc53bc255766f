"""Small deliberate faults, made one at a time in a temporary copy of the source. The tests should catch each."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
COPIED = ["src", "tests", "bench", "conftest.py", "pyproject.toml"]
TESTS_FAILED = 1  # pytest's exit code; any other but 0 means that the tests could not run
PATIENCE_SECONDS = 300


class Mutant(NamedTuple):
    name: str
    file: str  # under src/keepwarm
    old: str  # which must occur exactly once
    new: str
    tests: str  # paths under tests, with the likeliest first


FLEETS = "test_promises.py"
TOOLS = f"test_rare_turns.py rewrite/test_tool_changes.py {FLEETS}"
TEXT = f"test_rare_turns.py rewrite/test_system_changes.py {FLEETS}"
MARKERS = f"cost/test_markers.py {FLEETS}"
PARENTS = f"test_rare_turns.py lineage/test_parents.py {FLEETS}"
STORE = "store/test_contract.py"
STORED_STATE = f"test_rare_turns.py {FLEETS} {STORE}"
SHARING = "test_rare_turns.py cost/test_markers.py cost/test_fleets.py"
PATIENT = "features/test_patient_history.py test_edited_fleets.py"
POLICY = "policy"
CLIENTS_MARKERS = "rewrite/test_clients_markers.py"
FORECAST = "cost"
SPLITS = "api/test_splitting.py rewrite/test_split_text.py cost"
REVERSIBLE = "test_reversible.py faults/test_ways_out.py rewrite/test_split_text.py"

MUTANTS = [
    Mutant(
        "privacy: an unproven parent's text may be replaced",
        "rewrite/forms.py",
        "if text and text.withdraws and not parent.trusted:",
        "if False:",
        f"lineage/test_handover.py {FLEETS}",
    ),
    Mutant(
        "privacy: the store forgets that an insertion withdraws",
        "store/turns.py",
        "i.replaces, i.withdraws)",
        "i.replaces, False)",
        FLEETS,
    ),
    Mutant(
        "lineage: a branch is never noticed",
        "lineage/parents.py",
        "if ours and not self.owner.user and self._continued_by_another(candidate):",
        "if False:",
        PARENTS,
    ),
    Mutant(
        "lineage: a name is trusted across keys",
        "lineage/parents.py",
        "(self._same_user(candidate) and bool(proof))",
        "self._same_user(candidate)",
        PARENTS,
    ),
    Mutant(
        "lineage: the header yields to metadata",
        "lineage/parents.py",
        "user or request.user",
        "request.user or user",
        PARENTS,
    ),
    Mutant(
        "lineage: a named user's rival chats are not doubted",
        "lineage/parents.py",
        "not in_doubt and ",
        "",
        PARENTS,
    ),
    Mutant(
        "lineage: a reply's text is proof",
        "lineage/parents.py",
        "if proof and not rivals and not is_branch:",
        "if not rivals and not is_branch:",
        PARENTS,
    ),
    Mutant(
        "lineage: a retry counts as a branch",
        "lineage/parents.py",
        "if not (same_messages and (failed or trace.has_the_head_of(request))):",
        "if True:",
        PARENTS,
    ),
    Mutant("text: a clock may run backwards", "rewrite/clocks.py", "else step > 0", "else step != 0", TEXT),
    Mutant(
        "text: a clock need agree with only one request",
        "rewrite/clocks.py",
        "before.holds_at(times.before + zone) and after",
        "after",
        TEXT,
    ),
    Mutant(
        "text: moved lines count as kept",
        "rewrite/carry_text.py",
        "line in later if line in kept",
        "True if line in kept",
        TEXT,
    ),
    Mutant(
        "text: what was said before a compaction still counts",
        "rewrite/carry_text.py",
        "if i.patch and i.at > compacted_at",
        "if i.patch",
        TEXT,
    ),
    Mutant(
        "markers: the lookback reaches one block too far",
        "api/layout.py",
        ">= LOOKBACK",
        "> LOOKBACK",
        MARKERS,
    ),
    Mutant(
        "tools: a redefinition waits out a pause",
        "rewrite/carry_tools.py",
        "can_speak or not current, what",
        "True, what",
        TOOLS,
    ),
    Mutant(
        "tools: a name may change its kind",
        "rewrite/carry_tools.py",
        "if last and last.kind != tool.kind:",
        "if False:",
        TOOLS,
    ),
    Mutant(
        "tools: a forced tool need not be in the head",
        "rewrite/carry_tools.py",
        "not (in_head and offered and",
        "not (offered and",
        TOOLS,
    ),
    Mutant(
        "placement: an insertion outlives an edit before it",
        "rewrite/placement.py",
        "if request.prefix(insertions[-1].at) != insertions[-1].prefix:",
        "if False:",
        TOOLS,
    ),
    Mutant(
        "placement: effort is directed behind tool results",
        "rewrite/placement.py",
        "end if last.new_input else None)",
        "end)",
        TEXT,
    ),
    Mutant(
        "prices: thinking is given up to save money",
        "rewrite/forms.py",
        "keeps_thinking=keeps_thinking,",
        "keeps_thinking=False,",
        TOOLS,
    ),
    Mutant(
        "store: stripped thinking is forgotten",
        "store/turns.py",
        "lambda clues: leaf(_pack(clues))",
        "lambda clues: leaf(_pack([]))",
        STORED_STATE,
    ),
    Mutant(
        "store: the boundary's place is forgotten",
        "store/turns.py",
        "(split.origins, split.static)",
        "(split.origins, 0)",
        STORED_STATE,
    ),
    Mutant(
        "store: what was declared is taken for what was offered",
        "store/turns.py",
        "first if declared == offered else _write_definitions(declared)",
        "first",
        STORED_STATE,
    ),
    Mutant(
        "store: an altered branch is not noticed",
        "store/blobs.py",
        "if _branch_digest(data) != key:",
        "if False:",
        "store/test_blobs.py",
    ),
    Mutant(
        "store: a conversation expires by its first request",
        "store/retention.py",
        "HAVING MAX(started)",
        "HAVING MIN(started)",
        STORE,
    ),
    Mutant(
        "store: forgetting leaves the marks",
        "store/retention.py",
        "WHERE request IN (SELECT id {theirs})",
        "WHERE 1 = 0 AND request IN (SELECT id {theirs})",
        STORE,
    ),
    Mutant(
        "policy: an approval releases a denial",
        "policy/rules.py",
        'if approved and ruling.action == "hold" else',
        "if approved else",
        POLICY,
    ),
    Mutant(
        "policy: the mildest ruling wins", "policy/rules.py", "ruling = max(rulings", "ruling = min(rulings", POLICY
    ),
    Mutant(
        "policy: approving the text approves writing",
        "policy/rules.py",
        '(decision.may_write or "write" not in change.kinds)',
        "True",
        POLICY,
    ),
    Mutant(
        "policy: denying additions bans the name",
        "policy/rules.py",
        "return all(self._ruling(",
        "return any(self._ruling(",
        POLICY,
    ),
    Mutant(
        "policy: a rule for one actor applies to all",
        "policy/rules.py",
        "(not self.by or change.by in _each(self.by))",
        "True",
        POLICY,
    ),
    Mutant(
        "lineage: a name proves a history that was edited",
        "lineage/parents.py",
        "if self._opens_with(candidate):",
        "if True:",
        PARENTS,
    ),
    Mutant(
        "privacy: a head is taken from another user",
        "lineage/parents.py",
        "(self.credential, self.user, request.tools.content)",
        "(self.credential, 0, request.tools.content)",
        SHARING,
    ),
    Mutant(
        "privacy: an unproven parent's tools stay in the head",
        "rewrite/inheritance.py",
        "has_only_its_tools and ",
        "",
        PARENTS,
    ),
    Mutant(
        "boundary: an edit before it counts as declared",
        "rewrite/carry_text.py",
        'withdraws_nothing("".join(before.lasting), "".join(after.lasting), times)',
        "after.has_boundary",
        TEXT,
    ),
    Mutant(
        "patient: an unproven parent's text goes back in",
        "features/patient/patience.py",
        "is_own and (names_user or bool(parent.proof))",
        "True",
        PATIENT,
    ),
    Mutant(
        "patient: a withdrawn instruction goes back in",
        "features/patient/patience.py",
        "is_lasting_instruction or message.events",
        "message.events",
        PATIENT,
    ),
    Mutant(
        "patient: a summary is held back as a trim",
        "features/patient/stages.py",
        "if not comparison.has_only_trims():",
        "if False:",
        PATIENT,
    ),
    Mutant(
        "markers: an hour of ours may come after a shorter marker",
        "cost/markers.py",
        'yield max(least, most) if ttl == "1h" else least',
        'yield len(slots) if ttl == "1h" else least',
        MARKERS,
    ),
    Mutant(
        "markers: ours do not take the client's hour",
        "cost/markers.py",
        ".at, control_for(lifetime)",
        ".at, control_for(SHORT)",
        MARKERS,
    ),
    Mutant(
        "markers: a fifth is added",
        "cost/markers.py",
        "room = MAX_MARKERS - sum(",
        "room = MAX_MARKERS + 1 - sum(",
        MARKERS,
    ),
    Mutant(
        "splitting: text is split though markers are off",
        "rewrite/inputs.py",
        'self.options.markers != "off" and ',
        "",
        SPLITS,
    ),
    Mutant(
        "markers: with them off, a fifth is dropped",
        "cost/decision.py",
        ' or inputs.options.markers == "off":',
        ":",
        CLIENTS_MARKERS,
    ),
    Mutant(
        "markers: one on empty text stays in its tool result",
        "api/markers.py",
        'return marker.origin == "deep" and marker.block in',
        "return False and marker.block in",
        CLIENTS_MARKERS,
    ),
    Mutant(
        "markers: a write is priced as plain input",
        "cost/pricing.py",
        "rate = rates.write_long if index <= last_long else rates.write_short",
        "rate = 1",
        FORECAST,
    ),
    Mutant(
        "prices: dead weight is free",
        "cost/decision.py",
        " + dead_weight",
        "",
        TOOLS,
    ),
    Mutant(
        "forecast: an unmarked agent is not expected back",
        "cost/sightings.py",
        'return "likely" if looks_like_an_agent and not outline.marked else "unlikely"',
        'return "unlikely"',
        FORECAST,
    ),
    Mutant(
        "forecast: the client's markers are not believed",
        "cost/sightings.py",
        "if any(at <= marked for marked in outline.marked):",
        "if False:",
        FORECAST,
    ),
    Mutant(
        "forecast: nothing is learnt from a return",
        "engine/foresee.py",
        "in intent.decision.recall.lessons:",
        "in ():",
        FORECAST,
    ),
    Mutant(
        "forecast: what others send is not seen as shared",
        "cost/sightings.py",
        "by_another=sighting.conversation != conversation",
        "by_another=False",
        SHARING,
    ),
    Mutant("map: an entry never expires", "cost/cache_map.py", "entry.expires > now or is_kept_alive", "True", SHARING),
    Mutant("map: accounts share their entries", "engine/plan.py", "(credential, model))", "(0, model))", SHARING),
    Mutant(
        "map: split text reads the entry of whole text",
        "cost/cache_map.py",
        "_SPLIT_SALTS[section] if section <= at[0] else 0",
        "0",
        SPLITS,
    ),
    Mutant(
        "splitting: a line break is lost", "api/splitting.py", '"text": text[a:b]}', '"text": text[a : b - 1]}', SPLITS
    ),
    Mutant(
        "splitting: a part may be blank", "api/splitting.py", "if not text[start:end].isspace():", "if True:", SPLITS
    ),
    Mutant(
        "splitting: a step depends on the text after it",
        "api/splitting.py",
        "end // _STEPS_TO_DOUBLE",
        "len(text) // _STEPS_TO_DOUBLE",
        SPLITS,
    ),
    Mutant(
        "boundary: the static part is no place for a marker",
        "cost/places.py",
        "if state.split and state.split.static:",
        "if False:",
        SHARING,
    ),
    Mutant(
        "reversible: the setting is ignored",
        "rewrite/inputs.py",
        "return not (self.is_stateless or (self.thinking_is_at_stake and self.options.reversible))",
        "return True",
        REVERSIBLE,
    ),
    Mutant(
        "reversible: a lone change of effort is directed",
        "rewrite/forms.py",
        "may_direct = inputs.may_sign or",
        "may_direct = True or",
        TEXT,
    ),
    Mutant(
        "reversible: thinking that comes back goes unnoticed",
        "cost/counts.py",
        "self.replays_thinking |= reply.replayed_thinking",
        "pass",
        f"cost/test_forecast.py {REVERSIBLE}",
    ),
    Mutant(
        "reversible: the blocks change under replayed thinking",
        "rewrite/candidates.py",
        "if is_fixed or _thinking_needs_its_blocks(inputs, form):",
        "if is_fixed:",
        REVERSIBLE,
    ),
    Mutant(
        "reversible: a lost state is not tried as it began",
        "rewrite/forms.py",
        "ALL_TEXT if may_have_been_split else NO_TEXT",
        "NO_TEXT",
        REVERSIBLE,
    ),
    Mutant(
        "reversible: an altered conversation is not known as one",
        "cost/reconcile.py",
        "altered=rewritten_from is not None or",
        "altered=False and",
        REVERSIBLE,
    ),
]


def run_tests(copy, tests):
    """The exit code, and the first test that failed."""
    # Compiling everything again for each mutant would take longer than most of their tests.
    bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(copy / "bytecode")}
    environment = os.environ | bytecode | {"PYTHONPATH": str(copy / "src")}
    command = [sys.executable, "-m", "pytest", "-xq", "--tb=no", *(f"tests/{path}" for path in tests)]
    done = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
    failed = [line.split()[1] for line in done.stdout.splitlines() if line.startswith(("FAILED", "ERROR"))]
    return done.returncode, failed[0] if failed else (done.stdout or done.stderr).strip().rpartition("\n")[2]


def is_current(mutant, root=ROOT):
    path = root / "src/keepwarm" / mutant.file
    return path.exists() and path.read_text().count(mutant.old) == 1


def try_mutant(copy, mutant):
    if not is_current(mutant, copy):
        return "stale", f"its text is not in {mutant.file} exactly once"
    path = copy / "src/keepwarm" / mutant.file
    source = path.read_text()
    path.write_text(source.replace(mutant.old, mutant.new))
    try:
        code, detail = run_tests(copy, mutant.tests.split())
    finally:
        path.write_text(source)
    return {0: "survived", TESTS_FAILED: "killed"}.get(code, "broken"), detail


def main(words=(), baseline=True):
    chosen = [mutant for mutant in MUTANTS if not words or any(word in mutant.name for word in words)]
    if not chosen:
        raise SystemExit(f"No mutant's name holds any of: {', '.join(words)}")
    outcomes = Counter()
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder)
        for name in COPIED:
            (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
        if baseline:
            code, detail = run_tests(copy, sorted({path for mutant in chosen for path in mutant.tests.split()}))
            if code:
                raise SystemExit(f"The tests fail with no fault made, so they would seem to catch any: {detail}")
        for mutant in chosen:
            began = time.monotonic()
            outcome, detail = try_mutant(copy, mutant)
            outcomes[outcome] += 1
            print(f"{outcome:8} {time.monotonic() - began:3.0f} s  {mutant.name}: {detail}", flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return outcomes["killed"] < len(chosen)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="try only the mutants whose names hold one of these")
    parser.add_argument("--no-baseline", action="store_true", help="skip the first run, which has no fault")
    options = parser.parse_args()
    raise SystemExit(main(options.words, not options.no_baseline))
