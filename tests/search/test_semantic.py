import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import platformdirs
import pytest

from keepwarm import ToolIndex
from keepwarm.search import SearchError, model
from keepwarm.search.vectors import cached_vectors
from keepwarm.store import vectors
from tests.search.catalogue import TOOLS, tool


def embedded_positions(keys):
    positions = []

    def embed(position):
        positions.append(position)
        return np.full(2, keys[position][0], np.float32)

    assert cached_vectors(keys, 2, embed).tolist() == [[key[0]] * 2 for key in keys]
    return sorted(positions)


def test_only_new_vectors_are_computed():
    assert embedded_positions([b"a", b"b"]) == [0, 1]
    assert embedded_positions([b"b", b"c", b"a"]) == [1]
    assert (platformdirs.user_cache_path("keepwarm") / "vectors.db").stat().st_mode & 0o077 == 0


def test_damaged_cache_costs_only_time(caplog):
    embedded_positions([b"a"])
    (platformdirs.user_cache_path("keepwarm") / "vectors.db").write_text("not a database" * 99)
    assert embedded_positions([b"a"]) == [0]
    assert "Cannot cache tool vectors" in caplog.text


def test_without_a_home_folder_vectors_are_only_not_cached(monkeypatch, tmp_path, caplog):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("HOME")
    monkeypatch.setattr("pwd.getpwuid", lambda uid: {}[uid])
    assert embedded_positions([b"a"]) == embedded_positions([b"a"]) == [0]
    assert "Cannot cache tool vectors" in caplog.text and not [*tmp_path.iterdir()]


def test_a_fork_waits_until_the_cache_is_closed():
    reading, closed = threading.Event(), []

    def keys():
        reading.set()
        time.sleep(0.2)
        closed.append(True)
        yield b"a"

    with ThreadPoolExecutor(1) as pool:
        pool.submit(vectors.read, keys())
        assert reading.wait(10)
        if not (child := os.fork()):
            os._exit(not closed)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("value", [None, 1, ""])
def test_bad_semantic_value(value):
    with pytest.raises(SearchError, match="True, False or the model's folder"):
        ToolIndex(TOOLS, semantic=value)


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(SearchError, match=r"keepwarm\[semantic\]"):
        ToolIndex(TOOLS, semantic=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    # In a child, because the test process may only connect to loopback.
    script = "import json, keepwarm.search.model as m; m.load_model(True); print(json.dumps(str(m._download())))"
    environment = {"HF_HOME": str(tmp_path_factory.mktemp("hub")), **os.environ}
    return json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment, timeout=300))


@pytest.fixture
def index(folder):
    return ToolIndex(TOOLS, semantic=folder)


@pytest.mark.clients
class TestWithTheModel:
    def test_paraphrases_are_found(self, index):
        for query, best in {"will it rain tomorrow": "get_weather", "multiply two numbers": "calculator"}.items():
            assert ToolIndex(TOOLS).search(query) == []
            assert index.search(query)[0] == best

    def test_no_match_is_empty(self, index, folder):
        for query in ("", "zzzqqq", "xyzzy plugh", "12345", "股价", "milk the goats", "\ud800", "+jira send"):
            assert index.search(query) == [], query
        assert ToolIndex([], semantic=folder).search("weather") == []

    def test_keywords_and_query_forms_still_hold(self, index):
        assert index.search("火车票") == ["tickets"]
        assert index.search("find symbol")[0] == "mcp__serena__find_symbol"
        assert index.search("+slack send") == ["mcp__slack__send_message", "mcp__slack__list_channels"]
        assert index.search("weather \ud800 " * 1000)[0] == "get_weather"

    def test_a_changed_catalogue_embeds_only_the_change(self, index, folder, monkeypatch):
        texts, embed = [], model.EmbeddingModel.embed
        monkeypatch.setattr(model.EmbeddingModel, "embed", lambda self, text: texts.append(text) or embed(self, text))
        ToolIndex([*TOOLS[:-1], tool("menu", "Lists dishes.")], semantic=folder)
        assert texts == ["menu: Lists dishes.", "menu"]

    def test_threads_share_an_index(self, index):
        queries = ["will it rain", "write to a colleague", "add numbers"] * 20
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(index.search, queries)) == list(map(index.search, queries))

    def test_bad_folder(self, tmp_path):
        with pytest.raises(SearchError, match=r"must be a folder with tokenizer\.json"):
            ToolIndex(TOOLS, semantic=tmp_path)
        for name in ("tokenizer.json", "model.onnx"):
            (tmp_path / name).write_text("damaged")
        with pytest.raises(SearchError, match="Cannot load the model"):
            ToolIndex(TOOLS, semantic=tmp_path)
