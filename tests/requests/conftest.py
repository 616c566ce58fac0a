"""One process of the text engine serves every test here, with the parsers and templates that the recipes name."""

import contextlib
import json
import os

import anthropic
import openai
import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.pin import current_pin
from serving.catalog.plan import Overrides, plan_launch
from serving.catalog.recipes import load_recipe
from serving.environments.builder import engine_python
from testkit.checkpoints import random_models
from testkit.terminal import running_stack
from tests.in_engine.case_runner import TEXT_PINS

REQUEST_OPTIONS = ("--tool-call-parser", "--reasoning-parser", "--chat-template", "--reasoning-effort-map")
# Both families' templates close the reasoning of an assistant message.
THINKING_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}<think></think>{% endif %}"
    "{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n<think>"
)
# vLLM recognizes GLM-5.3's template by these: an effort line, no thinking switch, and a prompt that ends in <think>.
GLM_TEMPLATE = (
    "[gMASK]<sop>Reasoning Effort: {{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}\n"
    "{% if tools %}{{ tools | tojson }} as <tool_call>name<arg_key>key</arg_key><arg_value>value</arg_value>{% endif %}"
    + THINKING_TURNS
)
NEMOTRON_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    + THINKING_TURNS
    + "{% if enable_thinking is false %}</think>{% endif %}"
)
QWEN36_TEMPLATE = THINKING_TURNS + "{{ '\\n\\n</think>\\n\\n' if enable_thinking is false else '\\n' }}"
QWEN_TEMPLATE = (
    "{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% else %}"
    "<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}{% endfor %}"
)


def small_text_model(folder):
    """Replaces GLM and Nemotron, whose attention the CPU platform rejects. Request handling does not depend on it."""
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "max_position_embeddings": 8192}
    return random_models.write_chatml(folder, config | {"vocab_size": 1024})


FOLDERS = {
    "glm-5.3": (small_text_model, GLM_TEMPLATE),
    "nemotron-3": (small_text_model, NEMOTRON_TEMPLATE),
    "qwen3.6": (small_text_model, QWEN36_TEMPLATE),
    "gemma-4": (random_models.gemma, None),
    "llama-4": (random_models.llama, None),
    "qwen3-omni": (random_models.qwen3_omni, QWEN_TEMPLATE),
}


class Server:
    def __init__(self, url, home, vllm):
        self.url, self._home, self._vllm = url, home, vllm
        self.is_older = vllm is not None
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)

    def call(self, path, body=None):
        return self.openai.post(self.url + path, body=body, cast_to=object)

    def configure(self, recipe, output="Yes.", *, options=(), finish_reason="stop", outputs=None):
        """Serve later requests with that recipe's parsers and template, and a model that generates `output`."""
        planned = plan_launch(load_recipe(recipe), find_gpu("h200"), Overrides(vllm=self._vllm)).arguments
        kept = [word for n, flag in enumerate(planned) if flag in REQUEST_OPTIONS for word in planned[n : n + 2]]
        common = ["--enable-auto-tool-choice", "--served-model-name=m", "--max-model-len=8192", "--enforce-eager"]
        arguments = [str(self._folder(recipe)), *kept, *common, *options]
        script = {"output": output, "outputs": outputs or {}, "finish_reason": finish_reason}
        self.call("/script", {"arguments": arguments, **script})

    def chat(self, content="Hello", **fields):
        messages = [{"role": "user", "content": content}]
        stream = fields.pop("stream", False)
        return self.openai.chat.completions.create(model="m", messages=messages, stream=stream, extra_body=fields)

    def recorded(self, what):
        return self.call("/recorded")[what]

    def _folder(self, recipe):
        if not (folder := self._home / recipe).exists():
            write, template = FOLDERS[recipe]
            if self._vllm and recipe != "gemma-4":
                write = small_text_model  # it starts sooner, and only Gemma's parsers need tokens that it lacks
            config = json.loads((write(folder) / "config.json").read_text())
            config.pop("quantization_config", None)
            if thinker := config.get("thinker_config"):
                thinker["model_type"] = f"{config['model_type']}_thinker"
            (folder / "config.json").write_text(json.dumps(config))
            if template:
                (folder / "chat_template.jinja").write_text(template)
        return folder


@contextlib.contextmanager
def scripted_server(python, home, repository, vllm=None):
    environment = os.environ | dict(plan_launch(load_recipe("demo"), find_gpu("cpu")).env)
    environment |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    command = [python, "-m", "tests.requests.scripted_server", "{port}"]
    with running_stack(command, home, environment, repository) as stack:
        stack.wait_for("Uvicorn running")
        server = Server(stack.url, home, vllm)
        with server.openai, server.anthropic:
            yield server


@pytest.fixture(scope="session")
def server(tmp_path_factory, pytestconfig):
    """REQUESTS_PYTHON names another engine's interpreter, to see which of the tests it fails."""
    python = os.environ.get("REQUESTS_PYTHON") or engine_python("text")
    with scripted_server(python, tmp_path_factory.mktemp("requests"), pytestconfig.rootpath) as server:
        yield server


@pytest.fixture(scope="session", params=TEXT_PINS)
def pinned_server(request, tmp_path_factory, pytestconfig):
    """The server of each pinned release."""
    if request.param == current_pin().vllm_for("text"):
        yield request.getfixturevalue("server")
        return
    python = engine_python("text", vllm=request.param)
    with scripted_server(python, tmp_path_factory.mktemp("requests"), pytestconfig.rootpath, request.param) as server:
        yield server
