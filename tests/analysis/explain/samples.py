"""Traffic and transcripts made to order. The emulator bills the traffic."""

import base64
import copy
import json
from datetime import UTC, datetime

from keepwarm.emulator import Emulator, Reply
from tests.support.paused import Paused

MODEL = "claude-opus-4-8"
EPOCH = 1_790_000_000


def tool(name, description="Looks things up.", **more):
    schema = {"type": "object", "properties": {"query": {"type": "string", "description": description}}}
    return {"name": name, "input_schema": schema, **more}


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


class Agent:
    """Edit `body` and `betas` between turns. With a engine, requests go through it."""

    def __init__(self, name="a", emulator=None, engine=None, calls_tools=True, words=2000, log=None):
        self.name, self.emulator, self.engine, self.calls_tools = name, emulator or Emulator(), engine, calls_tools
        self.betas, self.headers, self.log = [], {}, [] if log is None else log
        self.body = {
            "model": MODEL,
            "max_tokens": 100,
            "cache_control": {"type": "ephemeral"},
            "tools": [tool("read"), tool("write"), tool("search")],
            "system": "Be brief.\n" + "word " * words + "\nMode: A",
            "messages": [{"role": "user", "content": f"Task {name}. " + "go " * (words // 10)}],
        }

    def mark_system(self):
        self.body["system"] = [{"type": "text", "text": self.body["system"], "cache_control": {"type": "ephemeral"}}]
        return self

    def send(self, reply=None):
        self.emulator.advance(1)
        headers = {"x-api-key": "dummy", "anthropic-beta": ",".join(self.betas)} | self.headers
        self.emulator.script(reply or Reply.text("Fine."))
        body, wire = json.dumps(self.body).encode(), headers
        if self.engine:
            from keepwarm.engine import Call

            exchange = Paused(self.engine, Call(body, headers, "upstream", "anthropic"))
            body, wire = exchange.body, headers | {"anthropic-beta": ",".join(exchange.betas)}
        response = self.emulator.handle("POST", "/v1/messages", wire, body)
        if self.engine:
            exchange.answer(response.status, response.body)
        request = {"path": "/v1/messages", "headers": headers, "body": copy.deepcopy(self.body)}
        answer = {"status": response.status, "body": json.loads(response.body)}
        self.log.append({"ts": EPOCH + self.emulator.now, "request": request, "response": answer})
        return copy.deepcopy(answer["body"])

    def turns(self, count=1):
        for _ in range(count):
            text = f"{self.name} step {len(self.log)}. " * 40
            content = self.send(Reply.tool_use("read", {"query": text}) if self.calls_tools else Reply.text(text))[
                "content"
            ]
            result = {"type": "tool_result", "tool_use_id": content[-1].get("id"), "content": text}
            answer = [result if self.calls_tools else {"type": "text", "text": "Next: " + text}]
            self.body["messages"] += [{"role": "assistant", "content": content}, {"role": "user", "content": answer}]
        return self


def without_responses(log):
    return lines({"ts": entry["ts"], "method": "POST", **entry["request"]} for entry in log)


def as_har(log, **dump):
    """With streamed replies in base64, and a page load among them."""
    entries = [{"request": {"method": "GET", "url": "https://example.com/"}, "response": {"status": 200}}]
    for entry in log:
        request, message = entry["request"], entry["response"]["body"]
        events = [{"type": "message_start", "message": message | {"content": []}}]
        for block in message["content"]:
            events += [{"type": "content_block_start", "content_block": block}, {"type": "content_block_stop"}]
        stream = "".join(f"data: {json.dumps(event)}\n\n" for event in [*events, {"type": "message_stop"}])
        sent = {"method": "POST", "url": "https://api.anthropic.com/v1/messages?beta=true"}
        sent["headers"] = [{"name": name.title(), "value": value} for name, value in request["headers"].items()]
        content = {"encoding": "base64", "text": base64.b64encode(stream.encode()).decode()}
        entries.append(
            {
                "startedDateTime": datetime.fromtimestamp(entry["ts"], UTC).isoformat(),
                "request": sent | {"postData": {"text": json.dumps(request["body"])}},
                "response": {"status": 200, "content": content},
            }
        )
    return json.dumps({"log": {"version": "1.2", "entries": entries}}, **dump)


class Session:
    """Rows as Claude Code writes them."""

    def __init__(self, name="s", **fields):
        self.rows, self.parent, self.now = [], None, EPOCH
        self.name, self.fields = name, {"sessionId": name, "version": "2.1.150", **fields}

    def row(self, kind, **fields):
        self.now += 1
        stamp = datetime.fromtimestamp(self.now, UTC).isoformat().replace("+00:00", "Z")
        links = {"parentUuid": self.parent, "uuid": f"{self.name}-{len(self.rows)}", "timestamp": stamp}
        self.rows.append({"type": kind, **links, **self.fields, **fields})
        self.parent = links["uuid"]
        return self

    def call(
        self, read, written, *, asked="Go.", model=MODEL, ttl="5m", uses="Bash", usage=None, reason=None, **fields
    ):
        """Two rows, of which only the second has the final output of 10 tokens."""
        self.row("user", message={"role": "user", "content": asked})
        counts = {"input_tokens": 3, "cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        counts |= {"cache_creation": {f"ephemeral_{ttl}_input_tokens": written}, **(usage or {})}
        message = {
            "id": f"msg-{self.parent}",
            "model": model,
            "diagnostics": reason and {"cache_miss_reason": {"type": reason}},
        }
        for output, block in ((1, {"type": "text", "text": "On it, café."}), (10, {"type": "tool_use", "name": uses})):
            self.row(
                "assistant",
                message=message | {"content": [block], "usage": counts | {"output_tokens": output}},
                **fields,
            )
        return self

    def shaped_call(self, read, written, tools, system="Be brief.", keep=None):
        """As versions that log each request's shape write it."""
        name = f"request-{len(self.rows)}"
        sent = [row for row in self.rows if row["type"] == "api-request"]
        shape = {"system": [{"type": "text", "text": system}], "tools": tools}
        self.rows.append({"type": "api-request-shape", "sessionId": self.name, "shapeHash": name, "shape": shape})
        link = {"base": sent[-1]["id"], "keep": sent[-1]["keep"] + 2 if keep is None else keep} if sent else {"keep": 0}
        request = {"id": name, "shapeHash": name, "params": {"model": MODEL, "betas": []}, "tail": ["x", "y"], **link}
        self.rows.append({"type": "api-request", "sessionId": self.name, **request})
        return self.call(read, written, requestRef=name)


def one_of_each():
    """Small files with a miss in each."""
    agent = Agent(words=5).turns(2)
    agent.body |= {
        "tools": [tool("read", "Reads."), tool("more", defer_loading=True)],
        "system": "Today is 2026-01-02.",
    }
    log = agent.turns().log
    threaded = [
        {"body": entry["request"]["body"] | {"thread": {"type": kind}}}
        for entry, kind in zip(log, ("create", "continue"), strict=False)
    ]
    session = Session().call(0, 5000, uses="ToolSearch").call(0, 6000, reason="tools_changed")
    session.row("system", subtype="compact_boundary").row(
        "attachment", attachment={"type": "deferred_tools_delta", "addedNames": ["a"]}
    )
    shaped = Session().shaped_call(0, 5000, [tool("read")]).shaped_call(0, 6000, [tool("read", "Reads.")], "Be kind.")
    return {
        "exchanges.jsonl": lines(log),
        "requests.jsonl": without_responses(log),
        "threads.jsonl": lines(threaded),
        "bodies.json": json.dumps([entry["request"]["body"] for entry in log]),
        "log.har": as_har(log),
        "transcript.jsonl": lines(session.call(2000, 500).rows),
        "shapes.jsonl": lines(shaped.rows),
    }
