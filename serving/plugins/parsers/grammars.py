"""Grammars for the calls that `tool_choice` forces, as xgrammar's structural tags.

xgrammar turns a schema into EBNF. Where that differs from what a template writes, the EBNF is edited.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from xgrammar import Grammar

from serving.plugins.parsers import families
from serving.plugins.parsers.custom_input import input_grammar, without_leading_caret
from serving.plugins.parsers.output import to_json

Format = dict[str, Any]

# Gemma's grammar needs several rules for each character that it counts.
_MAX_COUNTED_LENGTH = 256
_PYTHON_CONSTANTS = {"true": "True", "false": "False", "null": "None"}
_SPACE = r"whitespace\w*\{0, 2\}"


def _text(value: str) -> Format:
    return {"type": "const_string", "value": value}


def _sequence(*parts: Format | str) -> Format:
    return {"type": "sequence", "elements": [_text(part) if isinstance(part, str) else part for part in parts if part]}


def _any_of(parts: Iterable[Format]) -> Format:
    return {"type": "or", "elements": list(parts)}


def _optional(part: Format) -> Format:
    return {"type": "optional", "content": part}


def _ebnf(grammar: str) -> Format:
    return {"type": "grammar", "grammar": grammar}


def _json(schema: Any, style: str = "json") -> Format:
    return {"type": "json_schema", "json_schema": schema, "style": style, "max_whitespace_cnt": 2}


def _tag(content: Format) -> str:
    return json.dumps({"type": "structural_tag", "format": content})


def _printed(grammar: Any) -> str:
    """Return the EBNF. Its two-digit escapes are widened, because xgrammar would read more digits into them."""
    return re.sub(r"\\[\\x]", lambda match: r"\u00" if match[0] == r"\x" else match[0], str(grammar))


def _with_python_constants(grammar: str, words: Iterable[str]) -> str:
    for word in words:
        grammar = grammar.replace(f'("{word}")', f'("{word}" | "{_PYTHON_CONSTANTS[word]}")')
    return grammar


def _with_printable_patterns(node: dict[str, Any]) -> dict[str, Any]:
    pattern = node.get("pattern")
    return node | {"pattern": without_leading_caret(pattern)} if isinstance(pattern, str) else node


def _xml_arguments(schema: Any, style: str, closer: str, padding: str) -> str:
    """xgrammar allows any whitespace around a value, and in a string that would be part of the value."""
    schema = json.loads(json.dumps(schema), object_hook=_with_printable_patterns)
    grammar = _printed(Grammar.from_structural_tag(_tag(_json(schema, style))))
    padded = rf'{_SPACE} (\w+) {_SPACE} (?="{closer}")'
    return re.sub(padded, lambda match: f"{padding}{match[1]} {padding}", grammar)


def _glm_call(name: str, schema: Any) -> Format:
    return _sequence(f"<tool_call>{name}", _ebnf(_xml_arguments(schema, "glm_xml", "</arg_value>", "")), "</tool_call>")


def _nemotron_call(name: str, schema: Any) -> Format:
    # Strings have no quotes, so a word that the schema lists as a string has only one spelling.
    listed = "".join(re.findall(r'"(?:enum": \[.*?\]|const": "\w*")', json.dumps(schema)))
    words = [word for word in _PYTHON_CONSTANTS if f'"{word}"' not in listed]
    arguments = _with_python_constants(_xml_arguments(schema, "qwen_xml", "</parameter>", r'"\n" '), words)
    return _sequence(f"<tool_call>\n<function={name}>", _ebnf(arguments), "</function>\n</tool_call>")


def _for_gemma(node: Any) -> Any:
    """Sort properties as the template does, and turn a string's length into a pattern, which xgrammar enforces."""
    if isinstance(node, list):
        return list(map(_for_gemma, node))
    if not isinstance(node, dict):
        return node
    node = {key: value if key == "const" else _for_gemma(value) for key, value in node.items()}
    if isinstance(properties := node.get("properties"), dict):
        node["properties"] = dict(sorted(properties.items(), key=lambda item: item[0].lower()))
    lengths = {key: node.pop(key) for key in ("minLength", "maxLength") if isinstance(node.get(key), int)}
    counted = {key: length for key, length in lengths.items() if length <= _MAX_COUNTED_LENGTH}
    if counted and not node.keys() & {"pattern", "format"}:
        node["pattern"] = rf"^[\s\S]{{{counted.get('minLength', 0)},{counted.get('maxLength', '')}}}$"
    return node


@cache
def _has_gemma_style() -> bool:
    """False for the xgrammar that the older vLLM release requires."""
    try:
        Grammar.from_structural_tag(_tag(_json({"type": "object"}, "gemma")))
    except RuntimeError:
        return False
    return True


def _gemma_call(name: str, schema: Any) -> Format:
    if _has_gemma_style():
        arguments = _json(_for_gemma(schema), "gemma")
    else:
        arguments = _ebnf(_printed(Grammar.from_json_schema(json.dumps(schema), any_whitespace=False)))
    return _sequence(f"<|tool_call>call:{name}", arguments, "<tool_call|>")


def _hermes_call(name: str, schema: Any) -> Format:
    return _sequence(f'<tool_call>\n{{"name": {to_json(name)}, "arguments": ', _json(schema), "}\n</tool_call>")


def _llama_call(name: str, schema: Any) -> Format:
    """The outermost object becomes keyword arguments. Where it has no rule of its own, the call has the JSON form."""
    grammar = _printed(Grammar.from_json_schema(json.dumps(schema), any_whitespace=False))
    if not re.search(r'^root ::= \(\("\{"', grammar, re.MULTILINE) or re.search(r'"\$ref": "#/?"', json.dumps(schema)):
        return _sequence(f'{{"name": {to_json(name)}, "parameters": ', _json(schema), "}")

    def as_keywords(rule: re.Match[str]) -> str:
        text = re.sub(r'"\\"((?:[\w.$@-]|\\u[0-9a-f]{4})+)\\"" ": "', r'"\1="', rule[0])
        return text.replace(' ": "', ' "="').replace('("{"', '("("').replace(' "}")', ' ")")')

    grammar = re.sub(r"^root(_part_\d+)? ::= .*", as_keywords, grammar, flags=re.MULTILINE)
    return _sequence(name, _ebnf(_with_python_constants(grammar, _PYTHON_CONSTANTS)))


@dataclass(frozen=True)
class _Syntax:
    call: Callable[[str, Any], Format]
    around_input: tuple[str, str]  # a custom tool's call before and after its input, with NAME for the tool's name
    escapes: bool = False
    separator: str = ""
    brackets: tuple[str, str] = ("", "")


_SYNTAX = {
    families.GEMMA: _Syntax(_gemma_call, ('<|tool_call>call:NAME{input:<|"|>', '<|"|>}<tool_call|>')),
    families.GLM: _Syntax(
        _glm_call, ("<tool_call>NAME<arg_key>input</arg_key><arg_value>", "</arg_value></tool_call>")
    ),
    families.HERMES: _Syntax(
        _hermes_call,
        ('<tool_call>\n{"name": "NAME", "arguments": {"input": "', '"}}\n</tool_call>'),
        escapes=True,
        separator="\n",
    ),
    families.LLAMA: _Syntax(_llama_call, ('NAME(input="', '")'), escapes=True, separator=", ", brackets=("[", "]")),
    families.NEMOTRON: _Syntax(
        _nemotron_call,
        ("<tool_call>\n<function=NAME>\n<parameter=input>\n", "\n</parameter>\n</function>\n</tool_call>"),
        separator="\n",
    ),
}
_SYNTAX[families.QWEN] = _SYNTAX[families.NEMOTRON]


def call_format(family: families.Family, name: str, parameters: dict[str, Any] | None) -> Format:
    """Return the grammar of one call. It raises `RuntimeError` for a schema that xgrammar rejects."""
    schema = {"type": "object"} | (parameters or {"properties": {}, "additionalProperties": False})
    call = _SYNTAX[family].call(name, schema)
    Grammar.from_structural_tag(_tag(call))
    return call


def custom_call_format(family: families.Family, name: str, syntax: str, definition: str) -> Format:
    """Return the grammar of a call to a custom tool. It raises `RuntimeError` for a grammar that xgrammar rejects."""
    before, after = _SYNTAX[family].around_input
    text = _ebnf(input_grammar(syntax, definition, in_json=_SYNTAX[family].escapes))
    call = _sequence(before.replace("NAME", name), text, after)
    Grammar.from_structural_tag(_tag(call))
    return call


def structural_tag(family: families.Family, calls: list[Format], *, parallel: bool, may_think: bool) -> str:
    """Return the grammar of a reply that has one of the calls, or several if `parallel`."""
    syntax, call = _SYNTAX[family], _any_of(calls)
    space = {"type": "regex", "pattern": r"\n{0,2}"}
    parts: list[Format | str] = [space, syntax.brackets[0], call]
    if parallel:
        parts.append({"type": "star", "content": _sequence(syntax.separator, call)})
    if may_think and (thinking := family.thinking):
        thought = {"type": "any_text", "excludes": [*thinking.tags, *family.reader.triggers]}
        parts.insert(0, _optional(_sequence(thinking.openers[0], thought, thinking.tags[1])))
    return _tag(_sequence(*parts, syntax.brackets[1], space))
