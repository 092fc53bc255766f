"""The commonest real agent: stateless web workers, named users, a name and a clock in the prompt, retrieval on every
turn, and a window of eight turns. It runs offline against the emulator, with and without keepwarm.
"""

import json
import random
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime

import anthropic
import httpx2

import keepwarm
from keepwarm.emulator import Emulator, Reply

MODEL = "claude-opus-5-6"
WINDOW = 8  # turns
USERS, TURNS = ("Ann", "Bo", "Cy"), 24


def filler(about: str, words: int) -> str:
    """Stands in for real text."""
    vocabulary = ["order", "invoice", "customer", "refund", "parcel", "status", "amount", "region", "account"]
    return " ".join(random.Random(about).choices(vocabulary, k=words))


POLICY = "You are the support agent of a web shop.\n\n" + "\n".join(filler(f"rule {n}", 100) for n in range(30))
ORDER_SCHEMA = {"type": "object", "properties": {"order": {"type": "string"}, "detail": {"type": "boolean"}}}
TOOLS = [{"name": "look_up_order", "description": "Give an order's status.", "input_schema": ORDER_SCHEMA}]


def answer(client: anthropic.Anthropic, database: dict[str, str], user: str, question: str, now: float) -> str:
    """One web request. All that it knows of the conversation comes from the database."""
    system = f"""{POLICY}
__SYSTEM_PROMPT_DYNAMIC_BOUNDARY__
The customer is {user}.
Current time: {datetime.fromtimestamp(now, UTC):%Y-%m-%d %H:%M} UTC
<passages>{filler(f"retrieved for {question}", 400)}</passages>"""
    turns = [*json.loads(database.get(user, "[]")), [{"role": "user", "content": question}]][-WINDOW:]
    while True:
        reply = client.messages.create(
            model=MODEL,
            max_tokens=1024,
            system=system,
            tools=TOOLS,
            messages=[message for turn in turns for message in turn],
            metadata={"user_id": user},
            cache_control={"type": "ephemeral"},
        )
        turns[-1].append({"role": "assistant", "content": [block.to_dict() for block in reply.content]})
        if not (calls := [block for block in reply.content if block.type == "tool_use"]):
            database[user] = json.dumps(turns, sort_keys=True)  # as a jsonb column would
            return reply.content[-1].text
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": filler(str(c.input), 250)} for c in calls]
        turns[-1].append({"role": "user", "content": results})


def bill(middleware: Callable[[Callable[[], float]], list[keepwarm.Middleware]], *, thinking: str | None) -> float:
    """Three customers chat at once, each asking every 45 seconds. Gives the emulated dollars."""
    emulator, database, now = Emulator(), dict[str, str](), 1_800_000_000.0
    http = httpx2.Client(transport=emulator.transport())

    def clock() -> float:
        return now

    for turn in range(TURNS):
        for user in USERS:
            if turn % 2:
                emulator.script(
                    Reply.tool_use("look_up_order", {"order": user + str(turn), "detail": True}, thinking=thinking)
                )
            emulator.script(Reply.text(filler(f"answer {user} {turn}", 80), thinking=thinking))
            # A worker makes its client anew. For the real API, leave out all but `middleware`.
            client = anthropic.Anthropic(
                base_url="http://127.0.0.1:9", api_key="dummy", http_client=http, middleware=middleware(clock)
            )
            answer(client, database, user, filler(f"question {user} {turn}", 30), now)
            now += 15
            emulator.advance(15)
    # These are the prices of the model, in dollars for a million tokens.
    usages = [entry.usage for entry in emulator.requests if entry.usage]
    return sum(4 * u.input + 5 * u.write_5m + 8 * u.write_1h + 0.2 * u.read + 20 * u.output for u in usages) / 1e6


with tempfile.TemporaryDirectory() as folder:

    def kept_warm(clock: Callable[[], float]) -> list[keepwarm.Middleware]:
        return [
            keepwarm.Middleware(
                history="patient",
                stale_thinking="strip",
                # For the real API, leave out these three.
                state=f"{folder}/state.db",
                platform="anthropic",
                clock=clock,
            )
        ]

    # Sent directly, this agent's thinking would be a 400 on its second turn, so there the model does not think.
    direct, warm = bill(lambda _: [], thinking=None), bill(kept_warm, thinking="Let me check the policy.")
print(f"direct ${direct:.2f}, with keepwarm ${warm:.2f}: {warm / direct:.2f}x (emulated)")
