"""The prompts that the shipped templates give. tests/requests/test_prompts.py sends chats through vLLM's APIs."""

import json
import subprocess
from pathlib import Path

import pytest

from serving.catalog.recipes import TEMPLATES

IMAGE = {"type": "image"}
STRING = {"type": "string"}
ARGUMENTS = {"days": 3, "city": 'São "P",\n{x}', "Exact": True, "more": {"items": [1.5, "noon", []], "unit": None}}


def message(role, *parts, **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": content, **fields}


def call(name="f", arguments=None):
    return {"id": f"id-{name}", "function": {"name": name, "arguments": arguments or {}}}


def result(*parts, of="f"):
    return message("tool", *parts, tool_call_id=f"id-{of}")


def tool(parameters, description="D", **fields):
    function = {"name": "f", "description": description, "parameters": parameters, **fields}
    return {"type": "function", "function": function}


QUESTION = message("user", "Rain?")
CALL = message("assistant", tool_calls=[call()], reasoning="Look")
ANSWER = message("assistant", "No", reasoning="Dry")


@pytest.fixture(scope="module")
def render(patched_python):
    command = [patched_python, Path(__file__).with_name("render_in_engine.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def render(template, messages, settings):
            settings = {"bos_token": "<bos>", "add_generation_prompt": True} | settings
            print(json.dumps([str(TEMPLATES / template), messages, settings]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield render


@pytest.fixture
def gemma(render):
    """Shows the string delimiter as a single quote."""
    return lambda *messages, **settings: render("gemma-4.jinja", messages, settings).replace('<|"|>', "'")


@pytest.fixture
def llama(render):
    """Shows a header as its role in parentheses."""

    def prompt(*messages, **settings):
        text = render("llama-4.jinja", messages, settings)
        return text.replace("<|header_start|>", "(").replace("<|header_end|>\n\n", ")")

    return prompt


def after_question(prompt):
    return prompt.partition("Rain?<turn|>\n")[2] or prompt.partition("Rain?<|eot|>")[2]


def test_gemma_renders_a_plain_chat(gemma):
    chat = [message("system", " Be brief.\n"), QUESTION, ANSWER, message("user", IMAGE, " And this? ")]
    assert gemma(*chat) == (
        "<bos><|turn>system\nBe brief.<turn|>\n<|turn>user\nRain?<turn|>\n<|turn>model\nNo<turn|>\n"
        "<|turn>user\n<|image|>And this?<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
    )
    assert gemma(QUESTION, enable_thinking=True) == (
        "<bos><|turn>system\n<|think|>\n<turn|>\n<|turn>user\nRain?<turn|>\n<|turn>model\n"
    )


@pytest.mark.parametrize(
    ("first", "expected"),
    [
        ({"role": "system", "content": " One\n"}, "One"),
        (message("developer", " One\n"), "One"),
        (message("system", " One\n", "\n Two "), "One Two "),
        (message("system", "One", IMAGE), "One <|image|> "),
    ],
    ids=["string", "developer", "parts", "image"],
)
def test_gemma_trims_each_system_part(gemma, first, expected):
    assert gemma(first, add_generation_prompt=False) == f"<bos><|turn>system\n{expected}<turn|>\n"


GEMMA_CALL = "<|tool_call>call:f{}<tool_call|>"
GEMMA_RESULT = "<|tool_response>response:f{value:'dry'}<tool_response|>"
LOOK, DRY = "<|channel>thought\nLook\n<channel|>", "<|channel>thought\nDry\n<channel|>"
NEXT_QUESTION = "<turn|>\n<|turn>user\nRain?<turn|>\n"
GEMMA_TURNS = {
    "two replies": ([message("assistant", "A."), message("assistant", "B.")], "A.B.<turn|>\n"),
    "a reply, then a call": ([message("assistant", "A."), CALL, result("dry")], f"A.{LOOK}{GEMMA_CALL}{GEMMA_RESULT}"),
    "text beside a call": ([CALL | {"content": " A. "}, result("dry")], f"{LOOK}A.{GEMMA_CALL}{GEMMA_RESULT}"),
    "an answer": ([CALL, result("dry"), ANSWER], f"{LOOK}{GEMMA_CALL}{GEMMA_RESULT}{DRY}No<turn|>\n"),
    "old thoughts": ([CALL, result("dry"), ANSWER, QUESTION], f"{GEMMA_CALL}{GEMMA_RESULT}No{NEXT_QUESTION}"),
    "a question after a result": ([CALL, result("dry"), QUESTION], GEMMA_CALL + GEMMA_RESULT + NEXT_QUESTION),
    "a call with no result": ([CALL], f"{LOOK}{GEMMA_CALL}<|tool_response>"),
    "a result with no call": ([result("dry")], GEMMA_RESULT.replace(":f", ":unknown")),
    "results out of order": (
        [message("assistant", tool_calls=[call(), call("a-b.c")]), result("wet", of="a-b.c"), result("dry")],
        f"{GEMMA_CALL}<|tool_call>call:a-b.c{{}}<tool_call|>"
        f"<|tool_response>response:a-b.c{{value:'wet'}}<tool_response|>{GEMMA_RESULT}",
    ),
    "media in a result": (
        [CALL, result("d", IMAGE, "ry", {"type": "audio"})],
        f"{LOOK}{GEMMA_CALL}{GEMMA_RESULT}<|image|><|audio|>",
    ),
    "a tool search's result": (
        [CALL, result({"type": "tool_reference", "name": "g"})],
        LOOK + GEMMA_CALL + GEMMA_RESULT.replace("dry", "g\n"),
    ),
    "inline thoughts": ([message("assistant", f" A {LOOK}B{DRY} C <|channel>thought\nCut")], "A B C<turn|>\n"),
    "reasoning_content": ([message("assistant", "No", reasoning_content="Dry")], f"{DRY}No<turn|>\n"),
    "a later developer message": ([ANSWER, message("developer", "A.")], f"{DRY}No<turn|>\n<|turn>system\nA.<turn|>\n"),
}


@pytest.mark.parametrize(("messages", "expected"), GEMMA_TURNS.values(), ids=GEMMA_TURNS)
def test_gemma_keeps_replies_calls_and_results_in_one_model_turn(gemma, messages, expected):
    assert after_question(gemma(QUESTION, *messages, add_generation_prompt=False)) == f"<|turn>model\n{expected}"


def test_gemma_opens_a_thought_after_a_result_only_when_thinking_is_on(gemma):
    chat = [QUESTION, CALL | {"content": "A."}, result("dry")]
    assert gemma(*chat).endswith(GEMMA_RESULT)
    assert gemma(*chat, enable_thinking=True).endswith(f"{GEMMA_RESULT}<|channel>thought\n")


def test_gemma_preserves_only_the_thoughts_that_led_to_calls(gemma):
    prompt = gemma(QUESTION, CALL, result("dry"), ANSWER, QUESTION, enable_thinking=True, preserve_thinking=True)
    assert after_question(prompt) == f"<|turn>model\n{LOOK}{GEMMA_CALL}{GEMMA_RESULT}No{NEXT_QUESTION}<|turn>model\n"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (ARGUMENTS, """{city:'São "P",\n{x}',days:3,Exact:true,more:{items:[1.5,'noon',[]],unit:null}}"""),
        ({"a b": 1, "max-age": 2, "x[]": 3}, "{a b:1,max-age:2,x[]:3}"),
        ({"": 1, " a": 2, "b:c": {"d}": 3}}, "{'':1,' a':2,'b:c':{'d}':3}}"),
    ],
    ids=["values", "bare keys", "quoted keys"],
)
def test_gemma_writes_arguments(gemma, arguments, expected):
    prompt = gemma(QUESTION, message("assistant", tool_calls=[call("f", arguments)]))
    assert after_question(prompt) == f"<|turn>model\n<|tool_call>call:f{expected}<tool_call|><|tool_response>"


GEMMA_PROPERTIES = {
    "string": (
        {"type": "string", "title": "T", "enum": ["a"], "nullable": True, "description": "A"},
        "description:'A',enum:['a'],nullable:true,type:'STRING'",
    ),
    "empty keywords": (STRING | {"description": "", "enum": [], "nullable": False}, "type:'STRING'"),
    "any value": (True, "type:''"),
    "bare object": ({"type": "object"}, "properties:{},type:'OBJECT'"),
    "closed object": (
        {"type": "object", "properties": {"title": STRING}, "required": ["title"], "additionalProperties": False},
        "properties:{title:{type:'STRING'}},required:['title'],type:'OBJECT'",
    ),
    "array of objects": (
        {"type": "array", "items": {"type": "object", "properties": {"items": STRING}, "required": [], "title": "T"}},
        "items:{properties:{items:{type:'STRING'}},required:[],title:'T',type:'OBJECT'},type:'ARRAY'",
    ),
    "array of arrays": (
        {"type": "array", "items": {"type": "array", "items": STRING}},
        "items:{items:{'type':'string'},type:'ARRAY'},type:'ARRAY'",
    ),
    # Google's template omits or garbles the rest.
    "open object": (
        {"type": "object", "additionalProperties": {"type": "integer"}},
        "additionalProperties:{type:'INTEGER'},properties:{},type:'OBJECT'",
    ),
    "union": (
        {"anyOf": [{"$ref": "#/$defs/A"}, {"type": "null"}], "default": None},
        "anyOf:[{$ref:'#/$defs/A'},{type:'NULL'}],default:null",
    ),
    "type list": ({"type": ["array", "null"], "items": STRING}, "items:{type:'STRING'},type:['ARRAY','NULL']"),
    "limits": ({"type": "integer", "minimum": 0, "enum": [0, 1]}, "enum:[0,1],minimum:0,type:'INTEGER'"),
    "tuple": ({"type": "array", "prefixItems": [STRING]}, "prefixItems:[{type:'STRING'}],type:'ARRAY'"),
    "malformed": ({"type": 3, "anyOf": "x", "properties": [1]}, "anyOf:'x',properties:[1],type:3"),
}


@pytest.mark.parametrize(("schema", "expected"), GEMMA_PROPERTIES.values(), ids=GEMMA_PROPERTIES)
def test_gemma_declares_a_property(gemma, schema, expected):
    parameters = {"$schema": "S", "type": "object", "properties": {"p": schema}, "required": []}
    assert gemma(QUESTION, tools=[tool(parameters)]).partition("<turn|>")[0] == (
        "<bos><|turn>system\n<|tool>declaration:f{description:'D',parameters:{properties:{p:{"
        + expected
        + "}},type:'OBJECT'}}<tool|>"
    )


def test_gemma_declares_definitions_and_tools_that_lack_fields(gemma):
    tools = [tool(None, None), tool({"$defs": {"A": STRING}, "properties": {}})]
    assert gemma(message("system", "Be brief."), tools=tools, add_generation_prompt=False) == (
        "<bos><|turn>system\nBe brief.<|tool>declaration:f{description:''}<tool|>"
        "<|tool>declaration:f{description:'D',parameters:{$defs:{A:{type:'STRING'}}}}<tool|><turn|>\n"
    )


def test_llama_trims_only_the_first_system_message(llama):
    chat = [message("system", "\nBe ", "brief.\n"), message("user", IMAGE, " Hi "), ANSWER, message("developer", " A")]
    assert llama(*chat) == (
        "<bos>(system)Be brief.<|eot|>(user)<|image|> Hi <|eot|>(assistant)No<|eot|>(system) A<|eot|>(assistant)"
    )


def test_llama_lists_functions_after_the_system_message(llama):
    tools = [tool({"type": "object"}, strict=True), tool(None, None)]
    listed = json.dumps([{"name": "f", "description": "D", "parameters": {"type": "object"}}, {"name": "f"}], indent=4)
    alone = llama(QUESTION, tools=tools)
    assert alone.startswith("<bos>(system)You can call")
    assert alone.endswith(f"\n\n{listed}<|eot|>(user)Rain?<|eot|>(assistant)")
    assert llama(message("system", " "), QUESTION, tools=tools) == alone
    assert llama(message("system", "A.\n"), QUESTION, tools=tools) == alone.replace("(system)", "(system)A.\n\n")


def test_llama_ends_calls_and_results_with_eom(llama):
    calls = message("assistant", "A.", tool_calls=[call(), call("a-b.c")])
    found = result({"type": "tool_reference", "name": "g"}, of="a-b.c")
    assert after_question(llama(QUESTION, calls, result('"dry"'), found, ANSWER, add_generation_prompt=False)) == (
        '(assistant)A.[f(), a-b.c()]<|eom|>(ipython)"dry"<|eom|>(ipython)g\n<|eom|>(assistant)No<|eot|>'
    )


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (ARGUMENTS, r'days=3, city="São \"P\",\n{x}", Exact=True, more={"items": [1.5, "noon", []], "unit": None}'),
        ({"from": 1, "max-age": 2, "_": 3, "größe": 4}, "from=1, max-age=2, _=3, größe=4"),
        ({"": 1, "a b": 2, "c=d": 3}, '""=1, "a b"=2, "c=d"=3'),
    ],
    ids=["values", "bare keys", "quoted keys"],
)
def test_llama_writes_arguments(llama, arguments, expected):
    prompt = llama(QUESTION, message("assistant", tool_calls=[call("f", arguments)]))
    assert after_question(prompt) == f"(assistant)[f({expected})]<|eom|>(assistant)"
