"""A boto3 client in front of an emulated Bedrock, by each way that keepwarm has of standing between them."""

from contextlib import ExitStack, closing
from copy import deepcopy

import boto3
from botocore import UNSIGNED
from botocore.config import Config

import keepwarm
from keepwarm.emulator import Emulator
from keepwarm.engine import Engine
from keepwarm.gateway.server import in_thread
from keepwarm.settings import Settings
from keepwarm.store.database import open_database

MODEL = "global.anthropic.claude-sonnet-5-6"
POINT = {"cachePoint": {"type": "default"}}
RULES = "".join(f"Rule {number}: answer the customer with care.\n" for number in range(400))
KEY_ID, SECRET, SESSION_TOKEN = "AKIADUMMYGATEWAY", "dummy/gateway+secret", "dummy/session+token"
WAYS = ("attached", "signed", "api key")
_SESSION = boto3.Session(region_name="us-east-1")  # It holds the parsed service model, which is slow to load.


def tool(name, description="Looks it up."):
    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    return {"toolSpec": {"name": name, "description": description, "inputSchema": {"json": schema}}}


def without_points(value):
    if isinstance(value, list):
        return [without_points(item) for item in value if not (isinstance(item, dict) and "cachePoint" in item)]
    return {key: without_points(item) for key, item in value.items()} if isinstance(value, dict) else value


def denying(*names):
    return {"rules": [{"name": name, "action": "deny"} for name in names]}


def with_headers(client, headers):
    client.meta.events.register("before-call", lambda params, **_: params["headers"].update(headers))
    return client


class Site(ExitStack):
    def __init__(self, folder, monkeypatch):
        super().__init__()
        self.state = str(folder / "state.db")
        self.emulator = Emulator("bedrock-invoke", aws_secrets={KEY_ID: SECRET})
        self.upstream = self.enter_context(self.emulator.serve())
        variables = {"ACCESS_KEY_ID": KEY_ID, "SECRET_ACCESS_KEY": SECRET, "SESSION_TOKEN": SESSION_TOKEN}
        for name, value in (variables | {"REGION": "us-east-1"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)

    def boto(self, url, key_id=KEY_ID, secret=SECRET, attempts=1, token=None):
        config = Config(retries={"total_max_attempts": attempts}, signature_version=None if key_id else UNSIGNED)
        keys = {"aws_access_key_id": key_id or "-", "aws_secret_access_key": secret, "aws_session_token": token}
        return self.enter_context(closing(_SESSION.client("bedrock-runtime", endpoint_url=url, config=config, **keys)))

    def gateway(self, **options):
        settings = Settings(
            **{"upstream": self.upstream, "platform": "bedrock-invoke", **options}, port=0, state=self.state
        )
        self.engine = Engine(
            settings, self.enter_context(closing(open_database(self.state))), lambda: self.emulator.now + 1e9
        )
        return self.enter_context(in_thread(self.engine))

    def client(self, way, attempts=1, **options):
        if way == "attached":
            self.clock = lambda: self.emulator.now + 1e9
            return keepwarm.attach(
                self.boto(self.upstream, attempts=attempts), state=self.state, clock=self.clock, **options
            )
        if way == "signed":
            return self.boto(self.gateway(sign="aws", **options), "AKIADUMMYCALLER", "unchecked", attempts)
        client = self.boto(self.gateway(**options), None, attempts=attempts)
        return with_headers(client, {"authorization": "Bearer dummy-api-key"})

    def rows(self, columns):
        with closing(open_database(self.state)) as database:
            return [tuple(row) for row in database.rows(f"SELECT {columns} FROM requests ORDER BY id")]


class Agent:
    """It sends no cache points, and sends each reply back as it came."""

    def __init__(self, client, *, streams=False, model=MODEL):
        self.client, self.streams = client, streams
        self.request = {
            "modelId": model,
            "system": [{"text": RULES}],
            "toolConfig": {"tools": [tool("find"), tool("refund")]},
            "messages": [],
        }

    def say(self, text="Go on."):
        messages = self.request["messages"]
        calls = [block["toolUse"] for block in messages[-1]["content"] if "toolUse" in block] if messages else []
        results = [{"toolResult": {"toolUseId": each["toolUseId"], "content": [{"text": text}]}} for each in calls]
        request = deepcopy(self.request)
        request["messages"].append({"role": "user", "content": results or [{"text": text}]})
        reply = (self.client.converse_stream if self.streams else self.client.converse)(**request)
        content = assembled(reply["stream"]) if self.streams else reply["output"]["message"]["content"]
        self.request["messages"] = [*request["messages"], {"role": "assistant", "content": content}]
        return reply["ResponseMetadata"]["HTTPHeaders"]


def assembled(stream):
    blocks = {}
    for event in stream:
        match event:
            case {"contentBlockStart": {"contentBlockIndex": at, "start": {"toolUse": call}}}:
                blocks[at] = {"toolUse": call | {"input": {}}}
            case {"contentBlockDelta": {"contentBlockIndex": at, "delta": {"text": text}}}:
                blocks[at] = {"text": blocks.get(at, {"text": ""})["text"] + text}
            case {"contentBlockDelta": {"contentBlockIndex": at, "delta": {"reasoningContent": part}}}:
                thought = blocks.setdefault(at, {"reasoningContent": {"reasoningText": {"text": "", "signature": ""}}})
                for name, value in part.items():
                    thought["reasoningContent"]["reasoningText"][name] += value
    return [*blocks.values()]
