"""Runs in an engine: generates at random under a forced call's grammar, and checks what the parser makes of it."""

import json
import random

import jsonschema
import xgrammar

from testkit.tool_calls.formats import FORMATS
from testkit.tool_calls.schemas import draw_parameters
from testkit.tool_calls.vllm_parsers import VllmParser

LIMITS = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": r"^[\^a-c]{2}$"},
        "short": {"type": "string", "minLength": 2, "maxLength": 4},
        "level": {"type": "integer", "minimum": 1, "maximum": 3},
        "tree": {"$ref": "#"},
    },
    "required": ["code", "short"],
}
CHARACTERS = [chr(code) for code in range(32, 127)] + list("\nößü")
# These end values, so that a random reply ends too.
CLOSERS = ['"', "]", "}", ")", '<|"|>', "</arg_value>", "\n</parameter>", "<channel|>", "<eos>"]
VOCABULARY = CHARACTERS + CLOSERS


def _generate(rng, grammar):
    matcher, tokens = xgrammar.GrammarMatcher(grammar), []
    weights = [1] * len(CHARACTERS) + [12] * len(CLOSERS)
    while not matcher.is_terminated():
        order = sorted(range(len(VOCABULARY)), key=lambda token: rng.expovariate(weights[token]))
        if (token := next(filter(matcher.accept_token, order), None)) is None:
            return "".join(VOCABULARY[token] for token in tokens) + " and no token can follow"
        tokens.append(token)
    return "".join(VOCABULARY[token] for token in tokens[:-1])


def _fits(arguments, schema):
    try:
        return jsonschema.Draft202012Validator(schema).is_valid(json.loads(arguments))
    except ValueError:
        return False


def misfits(family, examples):
    """Return the replies that the grammar allows, and that are not only calls that fit their schemas."""
    tokenizer = xgrammar.TokenizerInfo(VOCABULARY, stop_token_ids=[len(VOCABULARY) - 1])
    compiler, parser, found = xgrammar.GrammarCompiler(tokenizer, max_threads=1), VllmParser(family), []
    for seed in range(examples):
        rng = random.Random(seed)
        tools = {"find-page": draw_parameters(rng) if seed else LIMITS, "get": draw_parameters(rng)}
        named = {"type": "function", "function": {"name": "find-page"}}
        instance, request = parser.start(tools, tool_choice="required" if seed % 2 else named)
        grammar = compiler.compile_structural_tag(instance.adjust_request(request).structured_outputs.structural_tag)
        for _ in range(3):
            output = _generate(rng, grammar)
            reply = parser.whole(tools, "</think>" * ("<think>" in FORMATS[family].prompt) + output)
            if reply.content or not reply.calls or not all(_fits(text, tools[name]) for name, text in reply.calls):
                found.append([seed, output, repr(reply)])
    return found
