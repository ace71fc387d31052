"""The JSON Schema of a stored report. `python -m ettap.report.schema` prints it."""

import json
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from ettap.report.report import FORMAT, FORMAT_VERSION, Report


class _WithNonFinite(GenerateJsonSchema):
    """A schema generator for which a float may be the name of a non-finite number."""

    def float_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": ["number", "string"], "pattern": "^(-?Infinity|NaN)$"}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def report_schema() -> dict[str, Any]:
    schema = pydantic.TypeAdapter(Report).json_schema(schema_generator=_WithNonFinite)
    stamp = {"format": {"const": FORMAT}, "version": {"enum": list(range(1, FORMAT_VERSION + 1))}}
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        **schema,
        "properties": stamp | schema["properties"],
        "required": [*stamp, *schema["required"]],
    }


if __name__ == "__main__":
    print(json.dumps(report_schema(), indent=1))
