import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from keepwarm.store.database import open_database
from tests.gateway.support import Gateway

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")


def application(name, state, upstream):
    command = [sys.executable, "-m", "tests.faults.forking", name, str(state), upstream.url]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes)


def answered(store):
    return store.rows("SELECT COUNT(*) FROM requests WHERE status = 200")[0][0]


@pytest.mark.parametrize("name", ["daemon", "daemon_without_hooks"])
def test_a_child_outlives_its_parent_beside_a_gateway(upstream, tmp_path, name):
    with application(name, tmp_path / "state.db", upstream) as parent:
        assert parent.wait() == 0
        for _ in range(3):
            print(file=parent.stdin, flush=True)
            assert parent.stdout.readline() == "sent\n", parent.stderr.read()
            with Gateway(upstream, tmp_path) as gateway:
                assert {gateway.ask().status for _ in range(5)} == {200}
        assert parent.communicate() == ("", "")
    with closing(open_database(str(tmp_path / "state.db"))) as store:
        assert (answered(store), store.rows("PRAGMA integrity_check")) == (31, [("ok",)])


def test_forks_while_other_threads_use_the_store(upstream, state):
    with application("busy", state, upstream) as parent:
        output, errors = parent.communicate()
    assert (output.split(), "Traceback" in errors) == (["0"] * 6, False), errors
    with closing(open_database(state)) as store:
        assert answered(store) == 14
