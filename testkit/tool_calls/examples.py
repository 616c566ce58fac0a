"""Seeded examples of a model's turn, and the rules that a parser must keep for each."""

import itertools
import json
import random
import re
from dataclasses import dataclass

import jsonschema

from testkit.tool_calls.formats import FORMATS
from testkit.tool_calls.schemas import draw_parameters, draw_value

RULES = ("round trip", "streamed equals whole", "nothing dropped")
NAMES = ["get", "get_weather", "find-page", "mcp__fs__read", "3d.render", "import", "ns:tool"]
SIGNS = [
    *" \n\t\"'\\,:=<>[](){}|",
    "\r\n",
    "\\n",
    "\\u0041",
    "\x01",
    "é",
    "漢",
    "🙂",
    "[1] ",
    "a long line of text " * 3,
]
LOOKALIKES = ["", "007", "12", "1.5", "true", "null", "None", "[1, 2]", '{"a": 1}', '"quoted"', " padded ", "\nline\n"]
_WORD = re.compile(r"w\d+x")


@dataclass(frozen=True)
class Reply:
    reasoning: str
    content: str
    calls: list  # each has a name, and its arguments as JSON text


@dataclass(frozen=True)
class Example:
    tools: dict
    output: str
    expected: Reply
    damaged: str  # the output, cut short or with a part missing
    seed: int

    def chunks(self, pieces):
        """Join the pieces of an output, which are characters or tokens, at random boundaries."""
        rng, rest, chunks = random.Random(self.seed), iter(pieces), []
        longest = rng.choice([1, 3, 12, 80])
        while chunk := list(itertools.islice(rest, rng.randint(1, longest))):
            chunks.append(chunk)
        return chunks or [[]]


class _Drawer:
    def __init__(self, family, seed):
        self.rng, self.format = random.Random(f"{family} {seed}"), FORMATS[family]
        self.words = (f"w{number}x" for number in itertools.count())
        self.tools = {name: draw_parameters(self.rng) for name in self.rng.sample(NAMES, self.rng.randint(1, 3))}
        # Half of the examples have none of the format's tags in their strings and prose.
        self.tags = self.format.tags if self.rng.random() < 0.5 else ()

    def text(self, tags):
        kinds = [lambda: next(self.words), lambda: self.rng.choice(SIGNS), lambda: self.rng.choice(tags or SIGNS)]
        return "".join(self.rng.choice(kinds)() for _ in range(self.rng.randint(1, 8)))

    def prose(self, *without):
        return next(self.words) + self.text([tag for tag in self.tags if tag not in without]) + next(self.words)

    def string(self):
        if self.rng.random() < 0.2:
            return self.rng.choice(LOOKALIKES)
        while True:
            text = self.text(self.tags)
            if not (self.format.ambiguous and self.format.ambiguous.search(text)):
                break
        if self.tags and self.rng.random() < 0.1:
            quoted = self.format.write_calls([(self.rng.choice(list(self.tools)), {"path": next(self.words)})])
            return next(self.words) + quoted + text
        return text

    def call(self):
        name, schema = self.rng.choice(list(self.tools.items()))
        while True:
            arguments = draw_value(self.rng, schema, schema, self.string)
            if self.format.quotes_strings or not any(_has_two_types(schema, arguments, key) for key in arguments):
                return name, arguments


def _has_two_types(schema, arguments, key):
    """Whether a string, written without quotes, is also another value that the schema admits."""
    if not isinstance(text := arguments[key], str):
        return False
    try:
        other = json.loads({"None": "null", "True": "true", "False": "false"}.get(text, text))
    except ValueError:
        return False
    return not isinstance(other, str) and jsonschema.Draft202012Validator(schema).is_valid(arguments | {key: other})


def draw_example(family, seed):
    draw = _Drawer(family, seed)
    rng, markup = draw.rng, draw.format
    reasoning = draw.prose("</think>", "<channel|>") if markup.reasoning else ""
    calls = [draw.call() for _ in range(rng.choice([0, 1, 1, 1, 2, 3]))]
    before = draw.prose("<|python_start|>") if rng.random() < 0.5 or not calls else ""
    # After a call, a closing tag could also be the end of the call's last string.
    closers = "</arg_value>", "</parameter>", "<tool_call|>", "<|python_start|>"
    after = draw.prose(*closers) if calls and rng.random() < 0.2 else ""
    written = markup.write_calls(calls).strip() if calls else ""
    output = markup.reasoning.replace("{}", reasoning) + before + written + after
    cut = rng.randrange(len(output))
    damaged = output[:cut] + rng.choice(["", output[cut + rng.randint(1, 12) :]])
    expected = Reply(reasoning, before + after, [(name, json.dumps(arguments)) for name, arguments in calls])
    return Example(draw.tools, output, expected, damaged, seed)


def _comparable(reply):
    """It ignores whitespace around the text, and how the arguments are spelled. 1, 1.0 and true stay different."""

    def canonical(arguments):
        try:
            return json.dumps(json.loads(arguments), sort_keys=True)
        except ValueError:
            return arguments

    return reply.reasoning.strip(), reply.content.strip(), [(name, canonical(text)) for name, text in reply.calls]


def broken_rules(example, parse):
    """`parse(example, output, streamed)` returns a `Reply`."""
    broken = set()
    for output in (example.output, example.damaged):
        whole, streamed = replies = [parse(example, output, streamed) for streamed in (False, True)]
        if output is example.output and any(_comparable(each) != _comparable(example.expected) for each in replies):
            broken.add(RULES[0])
        if _comparable(whole) != _comparable(streamed):
            broken.add(RULES[1])
        if any(set(_WORD.findall(output)) - set(_WORD.findall(repr(reply))) for reply in replies):
            broken.add(RULES[2])
    return broken
