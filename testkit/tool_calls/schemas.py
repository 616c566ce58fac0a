"""Draws JSON Schemas, and values that fit them."""

KEYS = ["path", "text", "n", "Limit", "from", "max-age", "2fa", "a.b", "$top", "user name", "größe", "type", "name"]
NUMBERS = [0, 7, -12, 2**53 + 1, 10**30]
FLOATS = [0.5, -1.0, 1e-07, 1e20, 3.14159]
SCALARS = ["string", "string", "string", "integer", "number", "boolean", "null"]


def draw_parameters(rng):
    definitions = {}
    schema = _draw_object(rng, definitions, 0)
    return schema | {"$defs": definitions} if definitions else schema


def _draw_object(rng, definitions, depth):
    keys = rng.sample(KEYS, rng.randint(0, 4 - depth))
    schema = {"type": "object", "properties": {key: _draw_schema(rng, definitions, depth + 1) for key in keys}}
    schema["required"] = [key for key in keys if rng.random() < 0.6]
    extra = rng.choice([None, None, False, False, True, {"type": "integer"}, {"type": "string"}])
    return schema if extra is None else schema | {"additionalProperties": extra}


def _draw_schema(rng, definitions, depth):
    def inner():
        return _draw_schema(rng, definitions, depth + 1)

    kinds = ["scalar"] * 5 + ["nullable", "enum", "open", "any"]
    match rng.choice(kinds + ["object", "array", "ref", "anyOf", "allOf"] * (depth < 3)):
        case "scalar":
            return {"type": rng.choice(SCALARS)}
        case "nullable":
            return {"type": [rng.choice(SCALARS[:-1]), "null"]}
        case "enum":
            return {"enum": rng.choice([["low", "high"], ["1", "2"], ["true", "null"], [1, 2], ["1", 2, None]])}
        case "open":
            return {"type": "object"}
        case "object":
            return _draw_object(rng, definitions, depth)
        case "array":
            return {"type": "array", "items": inner()}
        case "ref":
            target = inner()
            definitions[name := f"Model{len(definitions)}"] = target
            return {"$ref": f"#/$defs/{name}"}
        case "anyOf":
            return {"anyOf": [inner(), rng.choice([{"type": "null"}, inner()])]}
        case "allOf":
            return {"allOf": [inner()]}
    return {}


def draw_value(rng, schema, root, draw_string, depth=0):
    def inner(child):
        return draw_value(rng, child, root, draw_string, depth + 1)

    if "$ref" in schema:
        return inner(root["$defs"][schema["$ref"].rpartition("/")[2]])
    if options := schema.get("anyOf") or schema.get("allOf"):
        return inner(rng.choice(options))
    if "enum" in schema:
        return rng.choice(schema["enum"])
    kinds = schema.get("type") or SCALARS + ["object", "array"] * (depth < 4)
    match kinds if isinstance(kinds, str) else rng.choice(kinds):
        case "string":
            return draw_string()
        case "integer":
            return rng.choice(NUMBERS)
        case "number":
            return rng.choice(NUMBERS + FLOATS)
        case "boolean":
            return rng.random() < 0.5
        case "array":
            return [inner(schema.get("items", {})) for _ in range(rng.randint(0, 3))]
        case "object":
            declared, extra = schema.get("properties", {}), schema.get("additionalProperties", True)
            members = {key: declared[key] for key in declared if key in schema["required"] or rng.random() < 0.6}
            if extra is not False:
                others = [key for key in rng.sample(KEYS, rng.randint(0, 2)) if key not in declared]
                members |= dict.fromkeys(others, {} if extra is True else extra)
            return {key: inner(child) for key, child in members.items()}
    return None
