"""The emulator as the SDK, an HTTP client and the command line see it."""

import asyncio
import gzip
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import anthropic
import httpx2
import pytest

from keepwarm.emulator import Emulator, Reply
from tests.emulator.talk import BY_REFERENCE, HI, LONG, MARK, TOOLS, add, system, text

ASK = {"model": "claude-opus-5-6", "max_tokens": 100, "system": [text(LONG, MARK)], "messages": [HI]}
NOWHERE = "http://127.0.0.1:9"


def connect(emulator, kind=anthropic.Anthropic, **options):
    http = httpx2.Client(transport=emulator.transport())
    return kind(base_url=NOWHERE, http_client=http, max_retries=0, **options)


def test_a_stream_folds_into_the_logged_reply():
    emulator = Emulator()
    emulator.script(Reply.tool_use("a", {"words": "é" * 200}, thinking="Hm. " * 50))
    with emulator.serve() as url, anthropic.Anthropic(base_url=url).messages.stream(**ASK) as stream:
        message = stream.get_final_message().to_dict(exclude_none=True)
    reply = emulator.requests[0].reply
    assert [message[key] for key in ("content", "usage", "stop_reason")] == [
        reply["content"],
        reply["usage"],
        "tool_use",
    ]


def test_async_client():
    emulator = Emulator()
    client = anthropic.AsyncAnthropic(http_client=httpx2.AsyncClient(transport=emulator.transport()))
    assert asyncio.run(client.messages.create(**ASK)).usage.cache_creation_input_tokens > 0


def test_the_tool_runner_works_over_a_thread():
    @anthropic.beta_tool
    def double(x: int) -> str:
        """Doubles a number."""
        return str(2 * x)

    emulator = Emulator()
    emulator.script(Reply.tool_use("double", {"x": 2}, thinking="Hm."), Reply.text("4"))
    assert connect(emulator).beta.messages.tool_runner(**ASK, tools=[double]).until_done().content[0].text == "4"
    assert [(e.body["thread"]["type"], e.status) for e in emulator.requests] == [("create", 200), ("continue", 200)]


def test_scripted_errors():
    emulator = Emulator()
    client = connect(emulator)
    emulator.script(
        Reply.error(429, "Slow down.", headers={"retry-after": "7"}), Reply.error(529, "Busy.", mid_stream=True)
    )
    with pytest.raises(anthropic.RateLimitError, match="Slow down") as caught:
        client.messages.create(**ASK)
    assert caught.value.response.headers["retry-after"] == "7"
    with pytest.raises(anthropic.APIStatusError, match="Busy"):
        list(client.messages.create(**ASK, stream=True))
    assert [(entry.status, entry.usage is None) for entry in emulator.requests] == [(429, True), (200, False)]


def test_the_cache_belongs_to_the_credential_in_either_header():
    emulator, body = Emulator(), json.dumps(ASK).encode()
    for headers in ({"X-Api-Key": "a"}, {"Authorization": "Bearer a"}, {"Authorization": "Bearer b"}):
        emulator.handle("POST", "/v1/messages", headers, body)
    assert [entry.usage.read > 0 for entry in emulator.requests] == [False, True, False]
    assert emulator.handle("POST", "/v1/messages", {}, body).status == 401


def test_batches_and_models():
    client = connect(Emulator())
    items = [{"custom_id": "good", "params": ASK}, {"custom_id": "bad", "params": ASK | {"max_tokens": 0}}]
    batch = client.messages.batches.create(requests=items)
    assert client.messages.batches.retrieve(batch.id).request_counts.errored == 1
    results = client.messages.batches.results(batch.id)
    assert {item.custom_id: item.result.type for item in results} == {"good": "succeeded", "bad": "errored"}
    assert "claude-opus-5-6" in [model.id for model in client.models.list()]
    with pytest.raises(anthropic.NotFoundError):
        client.models.retrieve("claude-none")


@pytest.mark.parametrize("platform", ["vertex", "bedrock"])
def test_cloud_clients(platform):
    emulator = Emulator(platform)
    if platform == "vertex":
        client = connect(emulator, anthropic.AnthropicVertex, region="global", project_id="p", access_token="dummy")
        model = "claude-opus-5-6"
    else:
        pytest.importorskip("botocore", reason="the SDK reads Bedrock streams with botocore")
        keys = {"aws_access_key": "dummy", "aws_secret_key": "dummy", "aws_region": "us-east-1"}
        client, model = connect(emulator, anthropic.AnthropicBedrock, **keys), "us.anthropic.claude-opus-5-6-v1:0"
    ask = ASK | {"model": model, "tools": TOOLS, "messages": [HI, system(add("later"))], "betas": [BY_REFERENCE]}
    first = client.beta.messages.create(**ask)
    with client.beta.messages.stream(**ask) as stream:
        assert stream.get_final_message().usage.cache_read_input_tokens == first.usage.cache_creation_input_tokens > 0
    del ask["max_tokens"]
    assert [list(entry.offered) for entry in emulator.requests] == [["a", "later"]] * 2
    if platform == "bedrock":
        with pytest.raises(anthropic.BadRequestError, match="defer_loading"):
            client.beta.messages.count_tokens(**ask)
    else:
        assert client.beta.messages.count_tokens(**ask).input_tokens == emulator.requests[0].usage.prompt


def test_compressed_and_large_bodies():
    emulator = Emulator()
    body = gzip.compress(json.dumps(ASK | {"padding": "x" * 3_000_000}).encode())
    headers = {"x-api-key": "k", "content-encoding": "gzip"}
    assert emulator.handle("POST", "/v1/messages", headers, body).status == 200
    assert emulator.handle("POST", "/v1/messages", headers, b"not gzip").status == 400
    with emulator.serve() as url:
        assert httpx2.post(f"{url}/v1/messages", headers=headers, content=body).status_code == 200


def test_threads_each_get_one_scripted_reply():
    emulator = Emulator()
    emulator.script(*(Reply.text(str(number)) for number in range(200)))
    body = json.dumps(ASK).encode()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: emulator.handle("POST", "/v1/messages", {"x-api-key": "k"}, body), range(200)))
    assert sorted(int(entry.reply["content"][0]["text"]) for entry in emulator.requests) == list(range(200))
    assert sum(entry.usage.written > 0 for entry in emulator.requests) == 1


def test_the_command_and_its_controls(tmp_path):
    command = [sys.executable, "-m", "keepwarm", "emulate", "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as process:
        try:
            url = process.stdout.readline().split()[-1]
            control, client = (
                httpx2.Client(base_url=f"{url}/_emulator"),
                anthropic.Anthropic(base_url=url, api_key="hush"),
            )
            assert control.post("/script", json=[{"contnet": []}]).status_code == 400
            control.post("/script", json={"replies": [{"content": [text("Scripted.")]}]})
            assert client.messages.create(**ASK).content[0].text == "Scripted."
            client.messages.create(**ASK)
            control.post("/advance", json={"seconds": 301})
            client.messages.create(**ASK)
            log = control.get("/requests")
            assert [entry["usage"]["read"] > 0 for entry in log.json()] == [False, True, False]
            assert "hush" not in log.text
            control.post("/reset")
            assert control.get("/requests").json() == []
        finally:
            process.terminate()
