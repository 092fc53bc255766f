"""A tool appears once the user has signed in, and the cache survives. Runs offline, against the emulator."""

import tempfile

import anthropic

import keepwarm
from keepwarm.emulator import Emulator, Reply
from keepwarm.toolbox import current_conversation


def sign_in(code: str) -> str:
    """Check the one-time code that the user was sent."""
    signed_in = current_conversation().state["signed_in"] = code == "4711"  # code decides, not the model
    return "Signed in." if signed_in else "Wrong code."


def read_balance() -> str:
    """Give the balance of the user's account."""
    return "$1,250.00"


emulator = Emulator()
emulator.script(Reply.tool_use("sign_in", {"code": "4711"}), Reply.tool_use("read_balance"), Reply.text("$1,250."))

with emulator.serve() as url, tempfile.TemporaryDirectory() as tmp, keepwarm.Toolbox(state=f"{tmp}/state.db") as box:
    box.add(sign_in)
    box.add(read_balance, when=lambda chat: chat.state.get("signed_in"), reason="for signed-in users")

    # For the real API, leave out base_url, api_key, platform and both `state`s.
    middleware = keepwarm.Middleware(state=f"{tmp}/state.db", platform="anthropic")
    client = anthropic.Anthropic(base_url=url, api_key="dummy", middleware=[middleware])
    chat = box.conversation()
    messages = [{"role": "user", "content": "My code is 4711. What is my balance?"}]
    while True:
        tools = chat.tools(messages)
        reply = client.messages.create(
            model="claude-opus-5-6",
            max_tokens=1024,
            system="You are a careful bank assistant. " * 200,
            tools=tools,
            messages=messages,
            cache_control={"type": "ephemeral"},
        )
        print([tool["name"] for tool in tools], f"read {reply.usage.cache_read_input_tokens} tokens from the cache")
        if not (results := chat.run(reply)):
            break
        print("  ->", results[0]["content"])
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
