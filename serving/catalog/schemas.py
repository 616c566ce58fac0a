"""JSON Schemas of the user-written files, for editors. They accept the same spellings as the loader."""

from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from serving.catalog.known_answers import as_list

# The draft that YAML editors support best.
_DIALECT = "http://json-schema.org/draft-07/schema#"


def editor_schema(model: type[BaseModel]) -> JsonSchemaValue:
    return {"$schema": _DIALECT} | model.model_json_schema(schema_generator=_LenientSchema)


def _or_quoted(plain: JsonSchemaValue, pattern: str) -> JsonSchemaValue:
    return plain | {"type": [plain["type"], "string"], "pattern": f"^({pattern})$"}


class _LenientSchema(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        return super().str_schema(schema) | {"type": ["string", "number"]}

    def int_schema(self, schema: Any) -> JsonSchemaValue:
        return _or_quoted(super().int_schema(schema), "[0-9]+")

    def float_schema(self, schema: Any) -> JsonSchemaValue:
        return _or_quoted(super().float_schema(schema), "[0-9.]+")

    def bool_schema(self, schema: Any) -> JsonSchemaValue:
        return _or_quoted(super().bool_schema(schema), "true|false|yes|no|on|off")

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        result = super().function_before_schema(schema)
        return {"anyOf": [result, result["items"]]} if schema["function"]["function"] is as_list else result

    def model_fields_schema(self, schema: Any) -> JsonSchemaValue:
        result = super().model_fields_schema(schema)
        fields = result["properties"]
        for name, field in fields.items():
            if name not in result.get("required", ()) and "default" not in field:
                # A section whose entries are all commented out.
                described = {"description": field.pop("description")} if "description" in field else {}
                fields[name] = {"anyOf": [field, {"type": "null"}]} | described
        # As patterns, the underscored spellings are accepted and not offered.
        underscored = {f"^{name.replace('-', '[-_]')}$": field for name, field in fields.items() if "-" in name}
        return result | ({"patternProperties": underscored} if underscored else {})
