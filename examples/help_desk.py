"""An ordinary help desk, which knows nothing of keepwarm. Thirty new customers each ask it four questions."""

import os
import random
import sys
import uuid

import anthropic
from anthropic.types import MessageParam

CUSTOMERS, QUESTIONS = 30, 4


def filler(about: str, words: int) -> str:
    """Stands in for real text."""
    vocabulary = ["order", "invoice", "customer", "refund", "parcel", "status", "amount", "region", "account"]
    return " ".join(random.Random(about).choices(vocabulary, k=words))


POLICY = "You are the help desk of a web shop.\n\n" + "\n".join(filler(f"rule {n}", 80) for n in range(20))


def serve(client: anthropic.Anthropic, customer: str) -> None:
    messages: list[MessageParam] = []
    for question, waiting in enumerate(random.sample(range(100), QUESTIONS)):
        messages.append({"role": "user", "content": filler(f"{customer} {question}", random.randint(500, 900))})
        reply = client.messages.create(
            model="claude-opus-5-6",
            max_tokens=1000,
            system=f"{POLICY}\n\nCustomer: {customer}\nOpen tickets: {waiting}",
            messages=messages,
            metadata={"user_id": customer},
            cache_control={"type": "ephemeral"},
        )
        messages.append({"role": "assistant", "content": reply.content})


if os.environ.get("ANTHROPIC_BASE_URL") is None:
    sys.exit("Set ANTHROPIC_BASE_URL to the address of `keepwarm emulate`, as the tutorial shows.")
# The key is a dummy, so this program can never spend money.
with anthropic.Anthropic(api_key="dummy") as client:
    for _ in range(CUSTOMERS):
        serve(client, uuid.uuid4().hex[:8])
print(f"Answered {CUSTOMERS * QUESTIONS} questions from {CUSTOMERS} customers.")
