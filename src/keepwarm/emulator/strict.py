"""The API's limits on the schemas that it compiles into a grammar: strict tools and the output format."""

from collections.abc import Iterable, Iterator
from typing import Any

from keepwarm.api.prompt import Json
from keepwarm.emulator.call import ApiError, Submission

_NAMED_SCHEMAS = ("properties", "$defs", "definitions")
_INNER_SCHEMAS = ("items", "prefixItems", "anyOf", "allOf", "oneOf")
_STANDARD_KEYWORDS = frozenset(
    """$anchor $comment $defs $dynamicAnchor $dynamicRef $id $ref $schema $vocabulary additionalItems
    additionalProperties allOf anyOf const contains contentEncoding contentMediaType contentSchema default definitions
    dependencies dependentRequired dependentSchemas deprecated description else enum examples exclusiveMaximum
    exclusiveMinimum format if items maxContains maxItems maxLength maxProperties maximum minContains minItems minLength
    minProperties minimum multipleOf not oneOf pattern patternProperties prefixItems properties propertyNames readOnly
    required then title type unevaluatedItems unevaluatedProperties uniqueItems writeOnly""".split()  # noqa: SIM905
)


def check_strict(call: Submission, tools: Iterable[Json]) -> None:
    """The grammar is built from every tool that the request defines, whether or not it is on offer."""
    model = call.profile.model
    roots = [tool.get("input_schema") for tool in tools if tool.get("strict")]
    if len(roots) > model.strict_tool_limit:
        raise ApiError(
            f"Too many strict tools ({len(roots)}). The maximum number of strict tools supported is "
            f"{model.strict_tool_limit}. Try reducing the number of tools marked as strict."
        )
    output_format = (call.request.get("output_config") or {}).get("format")
    if isinstance(output_format, dict):
        roots.append(output_format.get("schema"))

    optional = unions = 0
    for schema in _schemas(roots):
        if model.strict_takes_standard_keywords_only and (unknown := schema.keys() - _STANDARD_KEYWORDS):
            raise ApiError(f"Invalid schema: the keyword '{min(unknown)}' is not supported in a strict schema")
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        for name, parameter in _table(schema, "properties").items():
            optional += name not in required
            unions += isinstance(parameter, dict) and ("anyOf" in parameter or isinstance(parameter.get("type"), list))
    if optional > model.strict_optional_limit:
        raise ApiError(
            f"Schemas contains too many optional parameters ({optional}), which would make grammar compilation "
            "inefficient. Reduce the number of optional parameters in your tool schemas "
            f"(limit: {model.strict_optional_limit})."
        )
    if unions > model.strict_union_limit:
        raise ApiError(
            f"Schemas contains too many parameters with union types ({unions} parameters with type arrays or anyOf). "
            "This causes exponential compilation cost. Reduce the number of nullable or union-typed parameters "
            f"(limit: {model.strict_union_limit} parameters with unions)."
        )


def _table(schema: Json, key: str) -> Json:
    return schema[key] if isinstance(schema.get(key), dict) else {}


def _schemas(value: Any) -> Iterator[Json]:
    """Every schema in a schema or a list of them, at any depth."""
    if isinstance(value, list):
        for item in value:
            yield from _schemas(item)
    elif isinstance(value, dict):
        yield value
        named = [inner for key in _NAMED_SCHEMAS for inner in _table(value, key).values()]
        yield from _schemas([*named, *(value.get(key) for key in _INNER_SCHEMAS)])
