"""The mutants take too long for the suite, so it checks only that each could still be tried."""

from bench.mutants import MUTANTS, ROOT, is_current


def test_every_mutant_has_its_text_exactly_once_and_its_tests():
    assert [mutant.name for mutant in MUTANTS if not is_current(mutant)] == []
    paths = {path for mutant in MUTANTS for path in mutant.tests.split()}
    assert [path for path in paths if not (ROOT / "tests" / path).exists()] == []
