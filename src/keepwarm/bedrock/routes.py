"""The paths of `bedrock-runtime` that call a model."""

import re
from typing import NamedTuple
from urllib.parse import quote

# Only an ARN may have a slash in it, so that no other service's path passes for a model's.
_MODEL_PATH = re.compile(
    r"/model/(?P<model>arn:[\w:.-]+(?:/[\w:.-]+)?|[^/]+)"
    r"/(?P<operation>invoke|invoke-with-response-stream|converse|converse-stream|count-tokens)$"
)


class ModelRoute(NamedTuple):
    model: str  # an id, an inference profile or an ARN
    operation: str

    @property
    def is_converse(self) -> bool:
        return self.operation.startswith("converse")

    @property
    def is_streamed(self) -> bool:
        return self.operation.endswith("stream")

    @property
    def counts(self) -> bool:
        return self.operation == "count-tokens"

    @property
    def invoke_path(self) -> str:
        """Where the same request goes in the Messages format, without a stream."""
        return f"/model/{quote(self.model, safe=':')}/invoke"


def route_of(path: str) -> ModelRoute | None:
    """`path` is decoded, and may have a prefix."""
    found = _MODEL_PATH.search(path)
    return ModelRoute(found["model"], found["operation"]) if found else None


def is_exactly_a_route(path: str) -> bool:
    return _MODEL_PATH.fullmatch(path) is not None


def without_a_stream(target: str) -> str:
    """The address for a keep-alive refresh."""
    return target.replace("/invoke-with-response-stream", "/invoke")
