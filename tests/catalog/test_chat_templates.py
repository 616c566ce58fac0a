import json
import subprocess
from pathlib import Path

import pytest

from serving.catalog.recipes import TEMPLATES

ARGUMENTS = {"city": 'São "P", {x}', "days": 3, "exact": True, "more": {"at": [1.5, "noon"], "unit": None}}
PARAMETERS = {
    "type": "object",
    "properties": {
        "type": {"type": "array", "items": {"type": "string"}},
        "city": {"description": "A", "type": "string"},
    },
    "required": ["city"],
}
CHATS = {
    "plain": {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "Hello", "reasoning": "Old thoughts"},
            {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "And this?"}]},
        ]
    },
    "tools": {
        "enable_thinking": True,
        "tools": [{"type": "function", "function": {"name": "weather", "description": "D", "parameters": PARAMETERS}}],
        "messages": [
            {"role": "user", "content": "Rain?"},
            {
                "role": "assistant",
                "content": [],
                "reasoning": "Look it up",
                "tool_calls": [{"id": "7", "function": {"name": "weather", "arguments": ARGUMENTS}}],
            },
            {"role": "tool", "tool_call_id": "7", "content": "dry"},
        ],
    },
}
QUESTION, CALL, RESULT = CHATS["tools"]["messages"]
ANSWER = {"role": "assistant", "content": "No", "reasoning": "So it is dry"}
MAP = [{"type": "text", "text": "See "}, {"type": "image"}, {"type": "text", "text": "the map"}, {"type": "audio"}]
CHATS |= {
    "result without thinking": {"messages": [QUESTION, CALL, RESULT]},
    "result with media": {"messages": [QUESTION, CALL, RESULT | {"content": MAP}], "enable_thinking": True},
    "next question": {"messages": [QUESTION, CALL, RESULT, ANSWER, QUESTION], "enable_thinking": True},
}
CHATS["preserved"] = CHATS["next question"] | {"preserve_thinking": True}


@pytest.fixture(scope="module")
def rendered(patched_python):
    chats = {name: chat | {"add_generation_prompt": True} for name, chat in CHATS.items()}
    command = [patched_python, Path(__file__).with_name("render_in_engine.py"), *TEMPLATES.glob("*.jinja")]
    answer = subprocess.run(command, input=json.dumps(chats), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(answer.stdout.splitlines()[-1])


@pytest.mark.parametrize("template", ["gemma-4.jinja", "llama-4.jinja"])
def test_vllm_keeps_images_in_place_and_reads_back_the_calls_that_the_template_writes(rendered, template):
    assert rendered[template]["content format"] == "openai"
    # Gemma's parser leaves the typing of bare values to the tool's schema.
    read_back, expected = (
        json.dumps(value, sort_keys=True).replace('"', "")
        for value in (rendered[template]["arguments read back"], ARGUMENTS)
    )
    assert read_back == expected


def test_gemma_renders_plain_and_tool_chats(rendered):
    assert rendered["gemma-4.jinja"]["plain"] == (
        "<bos><|turn>system\nBe brief.<turn|>\n<|turn>user\nHi<turn|>\n<|turn>model\nHello<turn|>\n"
        "<|turn>user\n<|image|>And this?<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
    )
    assert rendered["gemma-4.jinja"]["tools"].replace('<|"|>', "'") == (
        "<bos><|turn>system\n<|think|>\n<|tool>declaration:weather{description:'D',parameters:{properties:{"
        "city:{description:'A',type:'STRING'},type:{items:{type:'STRING'},type:'ARRAY'}},required:['city'],"
        "type:'OBJECT'}}<tool|><turn|>\n<|turn>user\nRain?<turn|>\n<|turn>model\n"
        "<|channel>thought\nLook it up\n<channel|>"
        """<|tool_call>call:weather{city:'São "P", {x}',days:3,exact:true,more:{at:[1.5,'noon'],unit:null}}"""
        "<tool_call|><|tool_response>response:weather{value:'dry'}<tool_response|><|channel>thought\n"
    )


def test_gemma_opens_no_thought_after_a_result_when_thinking_is_off(rendered):
    assert rendered["gemma-4.jinja"]["result without thinking"].endswith("<tool_response|>")


def test_gemma_puts_the_media_of_a_result_after_it(rendered):
    assert rendered["gemma-4.jinja"]["result with media"].endswith(
        '{value:<|"|>See the map<|"|>}<tool_response|><|image|><|audio|><|channel>thought\n'
    )


def test_gemma_keeps_earlier_thoughts_only_when_asked(rendered):
    dropped, kept = (rendered["gemma-4.jinja"][chat] for chat in ("next question", "preserved"))
    assert "<|channel>" not in dropped
    assert dropped.endswith("<tool_response|>No<turn|>\n<|turn>user\nRain?<turn|>\n<|turn>model\n")
    with_first = dropped.replace("<|tool_call>", "<|channel>thought\nLook it up\n<channel|><|tool_call>")
    assert kept == with_first.replace("No<turn|>", "<|channel>thought\nSo it is dry\n<channel|>No<turn|>")


def test_llama_renders_plain_and_tool_chats(rendered):
    plain, tools = (
        rendered["llama-4.jinja"][chat].replace("<|header_start|>", "(").replace("<|header_end|>\n\n", ")")
        for chat in ("plain", "tools")
    )
    assert plain == (
        "<bos>(system)Be brief.<|eot|>(user)Hi<|eot|>(assistant)Hello<|eot|>(user)<|image|>And this?<|eot|>(assistant)"
    )
    assert tools.startswith("<bos>(system)You can call")
    assert json.dumps([CHATS["tools"]["tools"][0]["function"]], indent=4) + "<|eot|>(user)Rain?" in tools
    assert tools.endswith(")]<|eot|>(ipython)dry<|eot|>(assistant)")
