"""Fuzz explain's readers: any file must give a report or a KeepwarmError, and the engine must log no fault.

    pip install atheris
    python -m bench.fuzz_explain CORPUS_FOLDER -max_total_time=600

An empty corpus is seeded with one small file of each format. Other arguments are libFuzzer's. It runs on after a
fault, and leaves one input for each failing line as fault-FILE-LINE in the current folder.
"""

import contextlib
import io
import json
import logging
import random
import sys
import tempfile
import traceback
from pathlib import Path

ODD_VALUES = [None, True, -1, 0, 2**70, 1.5, "", "x", "\ud800", "\x1b[2J[/b]", [], [None], [{}], {}, {"type": "text"}]


def swap_a_value(data, rng):
    """Byte edits mostly break the JSON, so half of the mutations keep it whole and change one value."""
    lines = data.split(b"\n")
    index = rng.randrange(len(lines))
    root = json.loads(lines[index])
    places, pending = [], [root]
    while pending:
        node = pending.pop()
        for key in node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
            places.append((node, key))
            pending.append(node[key])
    (node, key), (other, other_key) = rng.choice(places), rng.choice(places)
    if rng.random() < 0.25:
        del node[key]
    else:
        node[key] = rng.choice(ODD_VALUES) if rng.random() < 0.7 else json.loads(json.dumps(other[other_key]))
    lines[index] = json.dumps(root).encode()
    return b"\n".join(lines)


class Faults(logging.Handler):
    def emit(self, record):
        if record.exc_info:
            raise record.exc_info[1]


def keep(error, data):
    frame = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if "keepwarm" in frame.filename or frame.name == "explain"
    ][-1]
    if not (path := Path(f"fault-{Path(frame.filename).stem}-{frame.lineno}")).exists():
        path.write_bytes(data)
        print(f"FAULT {path}: {error!r}", file=sys.stderr)


def main() -> None:
    import atheris

    with atheris.instrument_imports(include=["keepwarm"]):
        import keepwarm.analysis.explain.traffic  # noqa: F401
        from keepwarm.analysis.explain.sources import explain_paths
        from keepwarm.analysis.explain.terminal import print_report
        from keepwarm.errors import KeepwarmError
        from keepwarm.settings import Settings
    from tests.analysis.explain.samples import one_of_each

    corpus, settings = Path(sys.argv[1]), Settings()
    corpus.mkdir(exist_ok=True)
    if not any(corpus.iterdir()):
        for name, content in one_of_each().items():
            (corpus / name).write_text(content)
    logging.getLogger("keepwarm").addHandler(Faults())

    def mutate(data, max_size, seed):
        if seed % 2:
            with contextlib.suppress(ValueError, IndexError, RecursionError):
                return swap_a_value(data, random.Random(seed))[:max_size]
        return atheris.Mutate(data, max_size)

    def explain(data):
        path.write_bytes(data)
        with contextlib.suppress(KeepwarmError), contextlib.redirect_stdout(io.StringIO()) as output:
            report = explain_paths([path], settings)
            json.dumps(report.to_json(), allow_nan=False)
            print_report(report, 3)
            assert b"\x1b" not in output.getvalue().encode()

    def attempt(data):
        try:
            explain(data)
        except Exception as error:
            keep(error, data)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "input")
        atheris.Setup(sys.argv, attempt, custom_mutator=mutate)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
