"""The choice of parsers, on small templates that write each family's syntax."""

import json

import pytest

from serving.auto_recipe.chat_files import ChatFiles, read_chat_files
from serving.auto_recipe.families import parsers_of
from serving.auto_recipe.generator import generate_recipe
from serving.auto_recipe.parsers import Parsers, choose_parsers
from serving.auto_recipe.template_samples import Samples, render_samples
from serving.catalog.gpus import find_gpu
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import TEMPLATES, load_recipe, shipped_recipe_names
from serving.preflight.checkpoints.reader import Checkpoint
from testkit.checkpoints.shards import write_checkpoint
from testkit.checkpoints.tiny_qwen import qwen3_moe

HERMES = '<tool_call>\n{"name": "NAME", "arguments": JSON}\n</tool_call>'
XML = "<tool_call>\n<function=NAME>\n<parameter=key>\nVALUE\n</parameter>\n</function>\n</tool_call>"
GLM = "<tool_call>NAME<arg_key>key</arg_key><arg_value>VALUE</arg_value></tool_call>"
MISTRAL = "[TOOL_CALLS]NAME[ARGS]JSON"
SEPARATOR = "<\uff5ctool▁sep\uff5c>"
# How the prompt ends.
ALWAYS = "<think>\n"
UNLESS_OFF = "<think>{% if enable_thinking is false %}</think>{% endif %}"
BY_ITSELF = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
IF_ON = "<think>{% if not enable_thinking %}</think>{% endif %}"
ONLY_IN_HISTORY = "{% set answer = messages[0].content.split('</think>')[-1] %}"


def template(call, ending="", tools="{{ tools | tojson if tools }}"):
    for word, value in (("NAME", "name"), ("JSON", "arguments | tojson"), ("VALUE", "arguments.key")):
        call = call.replace(word, "{{ call.function." + value + " }}")
    calls = "{% for call in message.tool_calls %}" + call + "{% endfor %}"
    return tools + "{% for message in messages %}{{ message.content }}" + calls + "{% endfor %}" + ending


def choose(text, recipe=None, **files):
    return choose_parsers({}, ChatFiles(text, **files), parsers_of(recipe and load_recipe(recipe)))


@pytest.mark.parametrize(
    ("text", "tool", "reasoning"),
    [
        (template(HERMES), "hermes", None),
        (template(HERMES, ONLY_IN_HISTORY), "hermes", None),
        (template(HERMES, BY_ITSELF), "hermes", "qwen3"),
        (template(HERMES, ALWAYS), "hermes", "deepseek_r1"),
        (template(XML, UNLESS_OFF), "qwen3_coder", "qwen3"),
        (template(XML, IF_ON), "qwen3_coder", "deepseek_v3"),
        (template(GLM, ALWAYS), "glm47", "glm45"),
        (template(GLM.replace("NAME", "NAME\n"), BY_ITSELF), "glm45", "glm45"),
        (template(f"<|end_of_role|>{HERMES}"), "granite4", None),
        (template("", "Write <|tool_call|> followed by a JSON list."), "granite", None),
        (template('<|end_header_id|>\n\n{"name": "NAME", "parameters": JSON}'), "llama3_json", None),
        (template('[TOOL_CALLS] [{"name": "NAME", "arguments": JSON}]'), "mistral", None),
        (template(MISTRAL, "{# [THINK] #}"), "mistral", "mistral"),
        (template(f"function{SEPARATOR}NAME\n```json\nJSON\n```", ALWAYS), "deepseek_v3", "deepseek_r1"),
        (template(f"<\uff5ctool▁call▁begin\uff5c>NAME{SEPARATOR}JSON", IF_ON), "deepseek_v31", "deepseek_v3"),
        (template("<|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>JSON"), "kimi_k2", None),
        (template('<minimax:tool_call>\n<invoke name="NAME">VALUE', ALWAYS), "minimax_m2", "minimax_m2"),
        ("{% generation %}" + template(HERMES) + "{% endgeneration %}", "hermes", None),
        ("{# " + HERMES + " #}" + template(XML), "qwen3_coder", None),
    ],
)
def test_the_template_decides(text, tool, reasoning):
    parsers = choose(text)
    assert (parsers.tool, parsers.reasoning) == (tool, reasoning)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "has no chat template"),
        ("{% if", "could not be rendered"),
        (template(HERMES, tools=""), "does not show the model tools"),
        (template(HERMES).replace("message.content", "message.content if message.role != 'tool'"), "their results"),
        (template("CALL NAME JSON", UNLESS_OFF), "unknown syntax"),
        (template("CALL NAME JSON", '<tool_call>{"name": <name>, "arguments": {} }'), "unknown syntax"),
    ],
)
def test_doubt_gives_no_parser_and_a_reason(text, reason):
    parsers = choose(text)
    assert parsers.options == {}
    assert reason in parsers.notes[0]


def test_a_parser_is_not_chosen_without_its_tokens():
    assert choose(template(MISTRAL, ALWAYS), added_tokens=frozenset({"<s>"})).options == {}


@pytest.mark.parametrize(
    "text",
    [
        "{{ messages.__class__.__mro__ }}{{ messages[0].content }}",
        "{{ 'a' * 2**31 }}{{ messages[0].content }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    ],
    ids=["leaves the sandbox", "fills the memory", "never ends"],
)
def test_a_template_is_contained(text):
    assert render_samples(text) == Samples()


@pytest.mark.parametrize(
    ("config", "files", "expected"),
    [
        ({"model_type": "gpt_oss"}, {}, Parsers("openai", "openai_gptoss")),
        ({"architectures": ["DeepseekV32ForCausalLM"]}, {}, Parsers("deepseek_v32", "deepseek_v3")),
        ({}, {"uses_mistral_common": True, "system_prompt": "[THINK]"}, Parsers("mistral", "mistral")),
    ],
)
def test_a_template_that_vllm_ignores_does_not_decide(config, files, expected):
    assert choose_parsers(config, ChatFiles(template(HERMES), **files), Parsers()) == expected


@pytest.mark.parametrize("name", [name for name in shipped_recipe_names() if load_recipe(name).model_type])
def test_a_family_keeps_its_parsers_without_a_template(name):
    assert choose("", name) == parsers_of(load_recipe(name)) != Parsers()


@pytest.mark.parametrize(
    ("recipe", "text", "expected"),
    [
        ("gemma-4", (TEMPLATES / "gemma-4.jinja").read_text(), ("gemma4", "gemma4", "gemma-4.jinja")),
        ("gemma-4", template("", tools=""), ("gemma4", "gemma4", "gemma-4.jinja")),
        ("gemma-4", template(HERMES), ("hermes", None, None)),
        ("llama-4", (TEMPLATES / "llama-4.jinja").read_text(), ("llama4_pythonic", None, "llama-4.jinja")),
        (
            "llama-4",
            template('<|header_end|>\n\n<|python_start|><|python_end|>{"name": "NAME", "parameters": JSON}'),
            ("llama4_pythonic", None, "llama-4.jinja"),
        ),
        ("nemotron-3", template(XML, UNLESS_OFF), ("qwen3_coder", "nemotron_v3", None)),
        ("nemotron-3", template("<TOOLCALL>NAME JSON"), (None, None, None)),
        ("glm-5.3", template(GLM), ("glm47", None, None)),
        ("qwen3-omni", template(HERMES, BY_ITSELF), ("hermes", "qwen3", None)),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 12 else "",
)
def test_a_fine_tune_keeps_only_what_its_template_agrees_with(recipe, text, expected):
    parsers = choose(text, recipe)
    assert (parsers.tool, parsers.reasoning, parsers.template) == expected


def test_templates_are_found_in_vllms_order(tmp_path):
    named = [{"name": "default", "template": "default"}, {"name": "tool_use", "template": "tool_use"}]
    for file, content, expected in [
        ("tokenizer_config.json", "[damaged", ""),
        ("chat_template.json", '{"chat_template": "processor"}', "processor"),
        ("tokenizer_config.json", json.dumps({"chat_template": named}), "tool_use"),
        ("chat_template.jinja", "file", "file"),
    ]:
        (tmp_path / file).write_text(content)
        assert read_chat_files(Checkpoint(tmp_path), None).template == expected
    (tmp_path / "mine").write_text("flag")
    assert read_chat_files(Checkpoint(tmp_path), str(tmp_path / "mine")).template == "flag"
    assert read_chat_files(Checkpoint(tmp_path), "{{ inline }}" * 99).template == "{{ inline }}" * 99


@pytest.mark.parametrize(
    ("tokenizer", "shard", "expected"),
    [
        ("tekken.json", "consolidated", True),
        ("tekken.json", "model", False),
        ("tokenizer.model.v1", "consolidated", False),
    ],
)
def test_mistrals_library_needs_its_weights_and_a_tokenizer_with_tools(tmp_path, tokenizer, shard, expected):
    (tmp_path / tokenizer).touch()
    assert read_chat_files(Checkpoint(tmp_path, shards=[f"{shard}.safetensors"]), None).uses_mistral_common == expected


@pytest.mark.parametrize(
    ("flags", "tool", "reasoning", "said"),
    [
        ((), "hermes", "qwen3", "with tool-call-parser hermes, reasoning-parser qwen3."),
        (("--chat-template", template(GLM)), "glm47", None, "with tool-call-parser glm47."),
        (("--tool-call-parser", "xlam"), "xlam", None, "vLLM's defaults."),
        (("--tokenizer", "org/other"), None, None, "no tool parser"),
    ],
)
def test_a_bare_checkpoint_starts_with_its_parsers(tmp_path, flags, tool, reasoning, said):
    config, tensors = qwen3_moe(num_hidden_layers=1)
    folder = write_checkpoint(tmp_path, config, tensors)
    (folder / "chat_template.jinja").write_text(template(HERMES, BY_ITSELF))
    generated = generate_recipe(str(folder), "cpu", Overrides(flags=flags), print)
    plan = plan_launch(generated.recipe, find_gpu("cpu"), Overrides(flags=flags))
    assert (plan.option("tool-call-parser"), plan.option("reasoning-parser")) == (tool, reasoning)
    assert said in generated.describe()
