"""An upgrade keeps the cache; a rollback also takes the bad text out of the request. Runs offline, emulated."""

import tempfile

import anthropic

import keepwarm
from keepwarm.emulator import Emulator, Reply


def forecast(city: str) -> str:
    """Give tomorrow's temperature in Celsius."""
    return f"{city}: 21 C"


def forecast_v2(city: str) -> str:
    """Give tomorrow's temperature in Fahrenheit."""
    return f"{city}: 21 F"


emulator = Emulator()
emulator.script(*[Reply.tool_use("forecast", {"city": "Oslo"})] * 4)

with emulator.serve() as url, tempfile.TemporaryDirectory() as tmp, keepwarm.Toolbox(state=f"{tmp}/state.db") as box:
    # For the real API, leave out base_url, api_key, platform and both `state`s.
    middleware = keepwarm.Middleware(state=f"{tmp}/state.db", platform="anthropic")
    client = anthropic.Anthropic(base_url=url, api_key="dummy", middleware=[middleware])
    chat = box.conversation()
    messages = [{"role": "user", "content": "Keep an eye on the weather in Oslo."}]

    def turn(label: str) -> None:
        reply = client.messages.create(
            model="claude-opus-5-6",
            max_tokens=1024,
            system="You are a weather assistant. " * 200,
            tools=chat.tools(messages),
            messages=messages,
            cache_control={"type": "ephemeral"},
        )
        results = chat.run(reply)
        messages.extend([{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}])
        print(f"{label}: {results[0]['content']}, read {reply.usage.cache_read_input_tokens} tokens from the cache")
        print("  the model can read the second version:", b"Fahrenheit" in emulator.requests[-1].raw)

    box.add(forecast)
    turn("first version")
    box.upgrade(forecast_v2, name="forecast", reason="switch to Fahrenheit")
    turn("upgraded")
    box.rollback("forecast", reason="it forgot to convert")
    turn("rolled back")
    turn("afterwards")
