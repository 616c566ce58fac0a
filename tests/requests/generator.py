"""Generates seeded requests from vLLM's OpenAPI document: a minimal request, plus a few fields with random values."""

import json
import math
import random

from tests.requests.media import red_png, red_video

ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
HELLO = [{"role": "user", "content": "Hello"}]
MINIMAL_INPUT = dict(
    zip(ROUTES, [("messages", HELLO), ("prompt", "Hello"), ("input", HELLO), ("messages", HELLO)], strict=True)
)
MAX_TOKENS_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
MAX_SHORT_TOKENS = 32

SMALL = [0, 1, 1, 2, 2, 3, 5, 20]
INTEGERS = [
    -1,
    -2,
    21,
    10**30,
    *(sign * 2**bits + by for bits in (7, 31, 63, 64) for sign in (1, -1) for by in (-1, 0)),
]
NUMBERS = [0.0, -0.0, 5e-324, 1e-45, 1e-38, 1e-9, 2.0, -2.0, 100.0, 3e38, 1e39, 1e308, math.inf, -math.inf, math.nan]
WORDS = ["a", "f", "Hello", " the", "1", "text"]
TEXTS = ["", " ", "\n", "\0", "\ud800", "é😀\u202e", "{{ 1 / 0 }}", "%s{0}", "{", "[]", "null", "-1", "a b " * 300]
TEXTS += ["<|end_of_text|>", "<|im_end|>", "</think>", "<tool_call>", "<|image_pad|>", "[" * 2000]
SIZES = [0, 4, 5, 127, 128, 129, 256, 257, 1024, 1025, 2000]
OBJECT = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
SCHEMAS = [OBJECT, OBJECT, {}, {"enum": []}, {"enum": ["\0", 1e308]}, {"$ref": "#"}, {"$ref": "#/a"}, {"type": "no"}]
SCHEMAS += [{"$defs": 1}, {"properties": [1]}, {"type": "string", "pattern": "(?<=a)\\1"}, {"not": {}}, {"allOf": []}]
SCHEMAS += [{"type": "integer", "minimum": 2**64, "maximum": 0}, {"type": "array", "minItems": 2**31}]
SCHEMAS += [{"type": "integer", "multipleOf": 7}, {"type": "object", "patternProperties": {"^a": {"type": "null"}}}]
SCHEMAS += [json.loads('{"items":' * 70 + "{}" + "}" * 70)]
TAG = {"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}
# Only data URLs: a generated request never makes a server fetch anything.
URLS = [red_png(1), red_png(64), red_png(64)[:90], red_video(32, 2), "data:", "data:audio/wav;base64,AAAA", ""]
# Values that get past the first validation of a field with this name, which its schema does not describe.
VALUES_BY_FIELD = {
    "n": [0, 1, 2, 2, 3, 11, -1, 2**31, 2**64],
    "regex": ["[ab]{2}", "a*", "", "(", "(?=a)b", "[^\\s\\S]", "\\x00", "a{99999999999}"],
    "grammar": ['root ::= "a" | "b"', 'start: "a"', "root ::= root", 'root ::= ""', "root ::= b", "start: /[/"],
    "structural_tag": [json.dumps(TAG), json.dumps(TAG | {"format": {}}), "{}", "[]", ""],
    "format": [TAG["format"], {"type": "json_object"}, {"type": "json_schema", "name": "a", "schema": OBJECT}],
    "arguments": ['{"a": 1}', "{}", "", "{", "[]", "1", "null", '{"a": NaN}'],
    "role": ["user", "user", "assistant", "system", "developer", "tool"],
    "data": [url.partition(",")[2] for url in URLS],
    "name": ["f"],
} | dict.fromkeys(("json", "schema", "parameters", "input_schema"), SCHEMAS)
KEYS = ["a", "", "type", "messages", "tools", "tokenize", "enable_thinking", "prompt_token_ids", "fps", "image", "size"]
KEYS += ["kv_transfer_params", "ec_transfer_params", "do_remote_prefill", "chat_template", "return_dict", "\ud800"]
TOOLS = {
    "/v1/chat/completions": {"type": "function", "function": {"name": "f", "parameters": OBJECT}},
    "/v1/responses": {"type": "function", "name": "f", "parameters": OBJECT},
    "/v1/messages": {"name": "f", "input_schema": OBJECT},
}
# Fields that reach the sampler or the scheduler are chosen more often.
FREQUENT_FIELDS = ["logit_bias", "allowed_token_ids", "stop_token_ids", "min_tokens", "bad_words", "seed", "n", "top_k"]
FREQUENT_FIELDS += ["structured_outputs", "response_format", "logprobs", "repetition_penalty", "tools", "tool_choice"]
# A field is rejected, or does nothing, without these.
PREREQUISITES = {
    "top_logprobs": {"logprobs": True},
    "logprob_token_ids": {"logprobs": True},
    "stream_options": {"stream": True},
    "stop_token_ids": {"min_tokens": 1},
    "length_penalty": {"use_beam_search": True},
    "continue_final_message": {"add_generation_prompt": False},
    "seed": {"n": 2},
}


def generate_request(document, model, seed, number):
    """Return a request's route and body. They depend only on the seed and number, so one can be replayed alone."""
    route = ROUTES[number % len(ROUTES)]
    return route, _RequestGenerator(document, random.Random(f"{seed}/{number}")).body(route, model)


def is_open_ended(body):
    """Whether the response may be as long as the model's context."""
    limits = [body[name] for name in MAX_TOKENS_FIELDS if name in body]
    return not all(isinstance(limit, int) and limit <= MAX_SHORT_TOKENS for limit in limits)


class _RequestGenerator:
    def __init__(self, document, generator):
        self._document, self._random, self._pick = document, generator, generator.choice

    def body(self, route, model):
        schema = self._document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
        fields = self._resolved(schema)["properties"]
        main, plain = MINIMAL_INPUT[route]
        length = "max_output_tokens" if route == "/v1/responses" else "max_tokens"
        body = {main: plain, length: self._pick([1, 2, 4, 8]), "stream": self._chance(0.3)}
        if self._chance(0.35):
            generated = self._value(fields[main], main, 0)
            body[main] = (
                plain + generated if isinstance(generated, list) and plain is HELLO and self._chance(0.5) else generated
            )
        names = self._random.sample(sorted(fields.keys() - {"model", main}), self._pick([0, 1, 1, 2, 3, 6]))
        names += self._random.sample([name for name in FREQUENT_FIELDS if name in fields], self._pick([0, 1, 2]))
        for name in names:
            prerequisites = PREREQUISITES.get(name, {}) | (
                {"tools": [TOOLS.get(route)]} if name == "tool_choice" else {}
            )
            if self._chance(0.8):
                body |= {key: value for key, value in prerequisites.items() if key in fields}
            body[name] = self._value(fields[name], name, 0)
        return body | {"model": model}

    def _chance(self, share):
        return self._random.random() < share

    def _resolved(self, schema):
        while isinstance(schema, dict) and "$ref" in schema:
            schema = self._document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        return schema if isinstance(schema, dict) else {}

    def _value(self, schema, name, depth):
        schema = self._resolved(schema)
        if depth > 8 or self._chance(0.02):
            return self._anything(2)
        if "const" in schema or "enum" in schema:
            return self._pick(schema.get("enum") or [schema["const"]])
        if name in VALUES_BY_FIELD and (name == "n" or self._chance(0.8)):
            return self._pick(VALUES_BY_FIELD[name])
        if options := schema.get("anyOf") or schema.get("oneOf"):
            filled = [option for option in options if option.get("type") != "null"]
            return self._value(self._pick(filled if self._chance(0.9) else options), name, depth)
        match schema.get("type"):
            case "null":
                return None
            case "boolean":
                return self._chance(0.6)
            case "integer":
                edges = [
                    int(schema[limit]) + by for limit in ("minimum", "maximum") if limit in schema for by in (-1, 0, 1)
                ]
                return self._pick(SMALL if self._chance(0.5) else INTEGERS + edges)
            case "number":
                return self._pick([0.1, 0.5, 1.0] if self._chance(0.3) else NUMBERS)
            case "string":
                return self._pick(URLS if "url" in name else WORDS if self._chance(0.6) else TEXTS)
            case "array":
                return self._array(self._resolved(schema.get("items")), name, depth)
            case "object":
                return self._object(schema, name, depth)
        return self._anything(0)

    def _array(self, item, name, depth):
        if item.get("type") == "integer" and self._chance(0.6):
            return self._token_ids()
        if item.get("type") == "string" and self._chance(0.2):
            return [f"w{number}" for number in range(self._pick(SIZES))]
        return [self._value(item, name, depth + 1) for _ in range(self._pick([0, 1, 1, 1, 2, 2, 3]))]

    def _token_ids(self):
        first = self._pick([0, 0, 1, 300, 49_150, 2**17])
        return list(range(first, first + self._pick([1, 1, 2] if self._chance(0.4) else SIZES)))

    def _object(self, schema, name, depth):
        if name == "logit_bias" and self._chance(0.9):
            return dict.fromkeys(map(str, self._token_ids()), self._pick(NUMBERS))
        if not (fields := schema.get("properties")):
            values = schema.get("additionalProperties")
            return {self._pick(KEYS): self._value(values, "", depth + 1) for _ in range(self._pick([0, 1, 1, 2]))}
        names = [key for key in schema.get("required", ()) if key in fields]
        if name == "structured_outputs":
            names += [self._pick(["json", "regex", "choice", "grammar", "json_object", "structural_tag"])]
        names += [key for key in fields if self._chance(0.9 if key in ("type", "content") else 1 / (1 + len(fields)))]
        return {key: self._value(fields[key], key, depth + 1) for key in dict.fromkeys(names)}

    def _anything(self, depth):
        if depth < 3 and self._chance(0.3):
            items = [self._anything(depth + 1) for _ in range(self._pick([0, 1, 2]))]
            return items if self._chance(0.5) else {self._pick(KEYS): item for item in items}
        return self._pick(self._pick([[None, True, False], SMALL, INTEGERS, NUMBERS, WORDS, TEXTS]))
