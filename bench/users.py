"""What a new named user costs as users pile up, all with the same 50 tools: `python -m bench.users`.

One store gets 100 users through the engine. Another gets 500, whose rows are then copied under other names until there
are 20,000; with `--sent 20000` all go through the engine. Then new users go to each store in turn, so that both see the
same load on the machine. It needs PostgreSQL.
"""

import argparse
import json
import statistics
import tempfile
import time
from contextlib import closing

from bench.load.servers import events
from keepwarm.engine import Call, Engine, Whole, run_blocking
from keepwarm.settings import Settings
from keepwarm.store.database import open_database
from keepwarm.store.ledger import COLUMNS
from tests.store.cluster import Cluster

FEW, MEASURED = 100, 100
TOOLS = [
    {"name": f"tool_{n}", "description": f"Does job {n}. " * 10, "input_schema": {"type": "object"}} for n in range(50)
]
POSTGRES_BYTES = (
    "SELECT SUM(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE schemaname = current_schema()"
)


def first_request(engine, user):
    """Its seconds, and those of this process's CPU."""
    request = {"model": "claude-opus-5-6", "max_tokens": 9, "tools": TOOLS, "metadata": {"user_id": f"user {user}"}}
    body = json.dumps(request | {"messages": [{"role": "user", "content": f"Question {user}"}]}).encode()
    reply = b"".join(events(f"toolu_{user}", 1, len(body)))
    call = Call(body, {"x-api-key": "dummy"}, "mock", "anthropic")
    began, cpu_began = time.perf_counter(), time.thread_time()
    exchange = run_blocking(engine, call, lambda _: Whole.recorded(200, reply))[0].exchange
    if exchange.action != "new":
        raise RuntimeError(exchange.reason)
    return time.perf_counter() - began, time.thread_time() - cpu_began


def store_bytes(database):
    return database.file_bytes() or database.rows(POSTGRES_BYTES)[0][0]


def copy_users(database, copies):
    """The ledger, its clues, and who has had which tools."""
    last = database.rows("SELECT MAX(id) FROM requests")[0][0]
    same = ", ".join(column for column in COLUMNS if column not in ("id", "conversation", "user_id"))
    is_original = "owner NOT LIKE 'tool%' AND owner NOT LIKE '%.%'"
    for n in range(1, copies + 1):
        with database.patiently(60), database.transaction() as connection:
            for statement in (
                f"""INSERT INTO requests (id, conversation, user_id, {same})
                SELECT id + {n * last}, conversation || '.{n}', user_id - {n}, {same}
                FROM requests WHERE id <= {last}""",
                f"""INSERT INTO marks SELECT mark - {n}, variant, request + {n * last}
                FROM marks WHERE request <= {last}""",
                f"""INSERT INTO tool_set_members SELECT owner || '.{n}', app, tool_set, seen FROM tool_set_members
                WHERE {is_original}""",
                f"""INSERT INTO tool_owners SELECT digest, owner || '.{n}', app, allowed, refusal, kinds, read_only,
                seen, code FROM tool_owners WHERE {is_original}""",
            ):
                connection.execute(statement)
    if not database.file_bytes():
        database.rows("SELECT setval(pg_get_serial_sequence('requests', 'id'), MAX(id)) FROM requests")


def compare(name, small_state, large_state, users, sent):
    with closing(open_database(small_state)) as small, closing(open_database(large_state)) as large:
        few, many = Engine(Settings(), small), Engine(Settings(), large)
        for engine, count in ((few, FEW), (many, sent)):
            for user in range(count):
                first_request(engine, user)
        each_bytes = (store_bytes(large) - store_bytes(small)) / (sent - FEW)
        copy_users(large, users // sent - 1)
        times = [(*first_request(few, FEW + n), *first_request(many, users + n)) for n in range(MEASURED)]
    early, early_cpu, late, late_cpu = (statistics.median(column) for column in zip(*times, strict=True))
    print(
        f"{name}: {early * 1000:.2f} ms after {FEW} users, {late * 1000:.2f} ms after {users:,}: {late / early:.2f}x "
        f"({late_cpu / early_cpu:.2f}x the CPU); {each_bytes:,.0f} bytes a user"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=20_000)
    parser.add_argument("--sent", type=int, default=500, help="how many of them go through the engine")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare("SQLite", f"{folder}/small.db", f"{folder}/large.db", options.users, options.sent)
    with Cluster() as cluster:
        compare("PostgreSQL", cluster.new_store(), cluster.new_store(), options.users, options.sent)


if __name__ == "__main__":
    main()
