"""`keepwarm explain` on each format at two sizes, beside a bare parse of the same files and any peers.

    python -m bench.explain [--megabytes 30] [--peers FOLDER]...

ccusage, kvleak and cachemiss run if they are on PATH or in a --peers folder, with an empty environment and no network.
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

MODEL = "claude-opus-4-7"
CALLS_PER_FILE, REWRITE_EVERY, TURNS = 270, 55, 20
PEERS = {
    "ccusage": ["claude", "daily", "--offline", "--json"],
    "kvleak": ["--json"],
    "cachemiss": ["--since", "90d", "--json"],
}
EXPLAIN = [sys.executable, "-m", "keepwarm", "explain", "--json"]
BARE_PARSE = """
import msgspec, pathlib, sys
decode = msgspec.json.Decoder().decode
for path in pathlib.Path(sys.argv[1]).rglob("*.*"):
    for line in path.open("rb"):
        decode(line)
"""
WORDS = ["the", "def", "return", "self", "value", "import", "error", "path", '"name":', "=", "(x)", "\n", "\n    "]


def transcript(rng, text, began):
    """One session of about 1.5 MB, in rows like Claude Code's, with a full rewrite now and then."""
    session, parent, cached, now = str(uuid.UUID(int=rng.getrandbits(128))), None, 0, began

    def some(size):
        start = rng.randrange(len(text) - size)
        return text[start : start + size]

    def row(kind, message, **more):
        nonlocal parent, now
        now += rng.uniform(0.5, 4)
        fields = {"parentUuid": parent, "isSidechain": False, "message": message, **more, "type": kind}
        parent = str(uuid.UUID(int=rng.getrandbits(128)))
        stamp = datetime.fromtimestamp(now, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        fields |= {"uuid": parent, "timestamp": stamp, "userType": "external", "cwd": "/home/dev/project"}
        fields |= {"sessionId": session, "version": "2.1.150", "gitBranch": "main"}
        return json.dumps(fields, separators=(",", ":")) + "\n"

    yield row("user", {"role": "user", "content": some(200)})
    for index in range(CALLS_PER_FILE):
        name, size = f"{rng.getrandbits(96):024x}", (cached or 20_000) + rng.randrange(100, 900)
        read = 0 if index % REWRITE_EVERY == 0 else cached
        usage = {"input_tokens": 3, "cache_creation_input_tokens": size - read, "cache_read_input_tokens": read}
        usage |= {"output_tokens": rng.randrange(50, 500), "service_tier": "standard"}
        usage |= {"cache_creation": {"ephemeral_1h_input_tokens": size - read, "ephemeral_5m_input_tokens": 0}}
        call = {"type": "tool_use", "id": f"toolu_{name}", "name": "Bash", "input": {"command": some(150)}}
        for block in [{"type": "text", "text": some(250)}, call] if index % 2 else [call]:
            message = {"model": MODEL, "id": f"msg_{name}", "type": "message", "role": "assistant"}
            yield row("assistant", message | {"content": [block], "usage": usage}, requestId=f"req_{name}")
        output, cached = some(min(50_000, int(rng.expovariate(1 / 1450)))), size
        result = {"tool_use_id": call["id"], "type": "tool_result", "content": output}
        yield row("user", {"role": "user", "content": [result]}, toolUseResult={"stdout": output, "stderr": ""})


def write_transcripts(folder, megabytes):
    rng = random.Random(1)
    text, size, count = " ".join(rng.choices(WORDS, k=100_000)), 0, 0
    (folder / "projects/-home-dev-project").mkdir(parents=True)
    while size < megabytes * 1e6:
        rows = [*transcript(rng, text, time.time() - 86_400 + count)]
        path = folder / "projects/-home-dev-project" / f"{json.loads(rows[0])['sessionId']}.jsonl"
        size, count = size + path.write_text("".join(rows)), count + 1
    return count * ((CALLS_PER_FILE - 1) // REWRITE_EVERY)


def write_traffic(folder, conversations):
    """The same conversations as JSON Lines, as a HAR file and as a ledger. Each gains a tool halfway."""
    from keepwarm.emulator import Emulator, Reply
    from keepwarm.engine import Call, Engine
    from keepwarm.settings import Settings
    from keepwarm.store.database import open_database
    from tests.support.paused import Paused

    rng, emulator, lines, entries = random.Random(2), Emulator(log_limit=0), [], []
    headers, url = {"x-api-key": "dummy"}, "https://api.anthropic.com/v1/messages"
    with closing(open_database(str(folder / "ledger/state.db"))) as database:
        engine = Engine(Settings(observe=True), database, lambda: emulator.now)
        for _ in range(conversations):
            system, messages = " ".join(rng.choices(WORDS, k=2000)), []
            for turn in range(TURNS):
                names = [f"tool_{n}" for n in range(10 + 2 * turn // TURNS)]
                messages.append({"role": "user", "content": " ".join(rng.choices(WORDS, k=400))})
                body = {"model": "claude-opus-5-5", "max_tokens": 100, "cache_control": {"type": "ephemeral"}}
                body["tools"] = [{"name": n, "description": n * 50, "input_schema": {"type": "object"}} for n in names]
                sent = json.dumps(body | {"system": system, "messages": messages})
                emulator.script(Reply.text(" ".join(rng.choices(WORDS, k=80))))
                emulator.advance(5)
                exchange = Paused(engine, Call(sent.encode(), headers, url, "anthropic"))
                reply = emulator.handle("POST", "/v1/messages", headers, sent.encode()).body.decode()
                exchange.answer(200, reply.encode())
                lines.append(
                    f'{{"ts": {emulator.now}, "request": {{"body": {sent}}}, "response": {{"body": {reply}}}}}\n'
                )
                request = {"method": "POST", "url": url, "postData": {"text": sent}}
                entries.append({"request": request, "response": {"status": 200, "content": {"text": reply}}})
                messages.append({"role": "assistant", "content": json.loads(reply)["content"]})
    for name, content in (
        ("jsonl/log.jsonl", "".join(lines)),
        ("har/log.har", json.dumps({"log": {"entries": entries}})),
    ):
        (folder / name).parent.mkdir()
        (folder / name).write_text(content)


def run(command, environment):
    """Wall seconds, CPU seconds, the peak MB of its largest process, and what it printed."""
    with tempfile.TemporaryFile() as output:
        began = time.perf_counter()
        child = subprocess.Popen(command, env=environment, stdout=output, stderr=subprocess.DEVNULL)
        _, status, used = os.wait4(child.pid, 0)
        wall, child.returncode = time.perf_counter() - began, status
        if status:
            raise SystemExit(f"{' '.join(map(str, command))} failed")
        output.seek(0)
        return wall, used.ru_utime + used.ru_stime, used.ru_maxrss / 1024, output.read()


def race(title, commands, environment, planted, repeats):
    rounds = [{name: run(command, environment) for name, command in commands.items()} for _ in range(repeats)]
    best = {name: [min(each[name][i] for each in rounds) for i in range(3)] for name in commands}
    report = json.loads(rounds[0]["keepwarm"][3])
    print(f"{title}: {report['requests']:,} requests, {len(report['misses']):,} misses ({planted:,} planted)")
    for name, (wall, cpu, memory) in best.items():
        ratios = f"{wall / best['keepwarm'][0]:.2f}x wall, {cpu / best['keepwarm'][1]:.2f}x CPU"
        print(f"  {name:11} {wall:6.2f} s wall {cpu:6.2f} s CPU {memory:5.0f} MB   {ratios}")


def in_a_child(function, *arguments):
    """A child's peak memory starts from its parent's, so this process must stay small."""
    with ProcessPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def main(arguments=()) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=30, help="of transcripts; ten times as much is run too")
    parser.add_argument("--peers", action="append", default=[], metavar="FOLDER")
    parser.add_argument("--repeats", type=int, default=3, help="the best is shown")
    options = parser.parse_args(arguments)
    path = os.pathsep.join([*options.peers, os.environ["PATH"]])
    offline = ["unshare", "--map-root-user", "--net"]
    peers = {name: [*offline, found, *rest] for name, rest in PEERS.items() if (found := shutil.which(name, path=path))}
    if not shutil.which("unshare"):
        peers = {}
    for scale in (1, 10):
        with tempfile.TemporaryDirectory() as temporary:
            home = Path(temporary)
            data = home / ".claude"
            environment = {"PATH": path, "HOME": temporary, "CLAUDE_CONFIG_DIR": str(data)}
            planted = in_a_child(write_transcripts, data, options.megabytes * scale)
            commands = {"keepwarm": [*EXPLAIN, data], "bare parse": [sys.executable, "-c", BARE_PARSE, data], **peers}
            race(f"{options.megabytes * scale} MB of transcripts", commands, environment, planted, options.repeats)
            in_a_child(write_traffic, home, 5 * scale)
            for name in ("jsonl", "har", "ledger"):
                file = min((home / name).iterdir())
                bare = [sys.executable, "-c", BARE_PARSE, home / ("jsonl" if name == "ledger" else name)]
                commands = {"keepwarm": [*EXPLAIN, file], "bare parse": bare}
                race(f"{file.stat().st_size / 1e6:.1f} MB {name}", commands, environment, 5 * scale, 1)


if __name__ == "__main__":
    main(sys.argv[1:])
