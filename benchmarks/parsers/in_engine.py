"""Runs in an engine's interpreter, stock or Patchbay's, and prints one measurement of its parsers as JSON."""

import collections
import json
import logging
import sys
import time

from testkit.tool_calls.examples import RULES, Reply, broken_rules, draw_example
from testkit.tool_calls.formats import FORMATS
from testkit.tool_calls.vllm_parsers import VllmParser

SIZES = (2_000, 200_000)
SECONDS_PER_CALL = 10
LINE = 'if (count[index] > limit) { print("over the limit", index); }\n'


def failures(family, examples):
    """Count the examples that break each rule, and any rule."""
    parser, counts, seeds = VllmParser(family), collections.Counter(), []

    def parse(example, output, streamed):
        try:
            if streamed:
                return parser.streamed(example.tools, example.chunks(parser.tokenizer.encode(output)))
            return parser.whole(example.tools, output)
        except Exception:  # noqa: BLE001 - the client would get an error and no reply
            return Reply("", "", [])

    for seed in range(examples):
        if broken := broken_rules(draw_example(family, seed), parse):
            counts.update(broken)
            seeds.append(seed)
    return {rule: counts[rule] for rule in RULES} | {"any": len(seeds), "first seeds": seeds[:10]}


def microseconds_per_token(parser, markup, size):
    """Return the mean for a file of `size` bytes, and the share of it that was parsed within the time limit."""
    output = markup.reasoning.format("Now.") + markup.write_calls([("write", {"text": LINE * (size // len(LINE))})])
    tools = {"write": {"type": "object", "properties": {"text": {"type": "string"}}}}
    chunks, start, done = [[token] for token in parser.tokenizer.encode(output)], time.process_time(), 0
    for done, _ in enumerate(parser.deltas(tools, chunks), 1):
        if done % 64 == 0 and time.process_time() - start > SECONDS_PER_CALL:
            break
    return (time.process_time() - start) / done * 1e6, done / len(chunks)


def speed(family):
    parser, markup = VllmParser(family), FORMATS[family]
    runs = {size: 3 if size == SIZES[0] else 1 for size in SIZES}
    return [min(microseconds_per_token(parser, markup, size) for _ in range(runs[size])) for size in SIZES]


if __name__ == "__main__":
    logging.disable()  # stock parsers log each malformed call
    examples = int(sys.argv[1])
    print(json.dumps({family: failures(family, examples) if examples else speed(family) for family in FORMATS}))
