"""Recall and speed of `ToolIndex`, beside bm25s with its defaults.

Install the `bench` extra and run `python -m bench.search --semantic --data FOLDER`. The data is not shipped. FOLDER has
a folder for each set, with `tools.jsonl` (definitions) and `queries.jsonl` (`query`, and `relevant` names). `mcp-large`
also has `queries-azure.jsonl`.

- livemcp: 527 tools and 282 searches by Claude Sonnet 4, with the tools that the benchmark's human annotators chose for
  each task. From icip-cas/LiveMCPBench@a928e57, Apache-2.0.
- azure: 180 tools and 473 of the maintainers' test prompts. From microsoft/mcp@9675685, MIT.
- metatool: 199 tools and 994 queries, written by ChatGPT and GPT-4 and checked by people. From
  HowieHwong/MetaTool@35e81bb, MIT.
- mcp-large: 3,554 tools with livemcp's queries, where a tool of the same name counts as right. From livemcp, azure,
  github/github-mcp-server@64a49f3 (MIT) and StacklokLabs/mcp-tef@1553c31 (Apache-2.0, a copy of MCP-Zero's catalogue).

Queries are halved by the CRC-32 of their text, and the weights were chosen on the tuning half. Gaps of under about 4
points on livemcp or mcp-large are noise, since their labels cover a whole task.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
import zlib
from functools import partial
from pathlib import Path
from unittest.mock import patch

from keepwarm import ToolIndex

DATA = Path(__file__).parents[2] / "shared" / "data" / "toolsearch"
SETS = ("livemcp", "azure", "metatool", "mcp-large")
HALVES = ("tuning", "held out", "all")


class Baseline:
    def __init__(self, tools):
        import bm25s

        self._names = [tool["name"] for tool in tools]
        self._tokenize = partial(bm25s.tokenize, return_ids=False, show_progress=False)
        self._index = bm25s.BM25()
        texts = [f"{tool['name']} {tool['description']}" for tool in tools]
        self._index.index(self._tokenize(texts), show_progress=False)

    def search(self, query):
        found, _ = self._index.retrieve(self._tokenize(query), k=5, show_progress=False)
        return [self._names[position] for position in found[0]]


def read(path):
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def half(query):
    """By the text, so that a query which two sets share is in the same half of both."""
    return HALVES[zlib.crc32(query["query"].encode()) % 2]


def recall(index, queries, part="all"):
    """The percentages of queries with a relevant tool in first place, and in the first five."""
    results = [(index.search(q["query"]), set(q["relevant"])) for q in queries if part in ("all", half(q))]
    return [100 * statistics.mean(bool(relevant & set(found[:k])) for found, relevant in results) for k in (1, 5)]


def timed(function, argument):
    start = time.process_time()
    return function(argument), time.process_time() - start


def print_recall(methods, data):
    print("Recall@1/@5, %:", *SETS, "mean", "azure queries on mcp-large", sep=" | ")
    for method, build in methods.items():
        runs = [(build(read(data / name / "tools.jsonl")), read(data / name / "queries.jsonl")) for name in SETS]
        runs.append((runs[-1][0], read(data / "mcp-large" / "queries-azure.jsonl")))
        for part in HALVES:
            *sets, crowded = (recall(index, queries, part) for index, queries in runs)
            mean = [statistics.mean(column) for column in zip(*sets, strict=True)]
            print(f"{method}, {part}", *(f"{one:.1f}/{five:.1f}" for one, five in [*sets, mean, crowded]), sep=" | ")


def print_speed(methods, data):
    tools, queries = read(data / "mcp-large" / "tools.jsonl"), read(data / "mcp-large" / "queries.jsonl")
    copies = [
        {**tool, "name": f"{tool['name']}_{copy}", "server": f"{tool['server']}{copy}"}
        for copy in range(10)
        for tool in tools
    ]
    print("CPU time:", "tools", "first index s", "second index s", "median query ms", "p99 ms", sep=" | ")
    for catalogue in (tools, copies[:35_000]):
        for method, build in methods.items():
            build(tools[:1])  # imports and model loading are not timed
            with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, XDG_CACHE_HOME=cache):
                _, first = timed(build, catalogue)
                index, second = timed(build, catalogue)
            times = [1000 * timed(index.search, query["query"])[1] for query in queries]
            figures = (first, second, statistics.median(times), statistics.quantiles(times, n=100)[-1])
            print(method, len(catalogue), *(f"{figure:.2f}" for figure in figures), sep=" | ", flush=True)


def main(data: Path = DATA, semantic: bool = False) -> None:
    if not data.is_dir():
        print("Skipped: the tool search data sets are absent. Name their folder with --data.")
        return
    methods = {"bm25s": Baseline, "keywords": ToolIndex}
    if semantic:
        methods["semantic"] = partial(ToolIndex, semantic=True)
    print_recall(methods, data)
    print_speed(methods, data)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--semantic", action="store_true", help="downloads the model, and embeds for some minutes")
    main(**vars(parser.parse_args()))
