import subprocess

import openai
import pytest

from serving.catalog.recipes import load_recipe
from serving.plugins.cpu import select_platform
from tests.plugins.reference import greedy_tokens
from tests.stack import PATCHBAY, running_stack

# The kernels that the demo's dense model never reaches: experts, and a sliding window.
BUILD_SMALL_MOE = """
import sys, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])
torch.manual_seed(0)
config = transformers.MixtralConfig(
    vocab_size=len(tokenizer), hidden_size=128, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, num_local_experts=4, num_experts_per_tok=2, sliding_window=8, initializer_range=0.2,
    max_position_embeddings=256,
)
transformers.MixtralForCausalLM(config).save_pretrained(sys.argv[2])
tokenizer.save_pretrained(sys.argv[2])
"""


def test_the_plugin_is_inert_unless_switched_on(monkeypatch):
    monkeypatch.delenv("PATCHBAY_CPU_PLATFORM", raising=False)
    assert select_platform() is None
    monkeypatch.setenv("PATCHBAY_CPU_PLATFORM", "1")
    assert select_platform().endswith("TorchCpuPlatform")


@pytest.mark.slow
def test_a_users_recipe_for_a_moe_folder_matches_transformers(tmp_path, stock_python):
    weights = tmp_path / "my weights"
    subprocess.run([stock_python, "-c", BUILD_SMALL_MOE, load_recipe("demo").checkpoint, weights], check=True)
    (tmp_path / "mine.yaml").write_text("checkpoint: ./my weights\ngpus:\n  cpu:\n")
    prompts = ["Experts take turns, and each of them sees a window of only eight tokens at a time. " * 3, "Hello"]
    with running_stack([*PATCHBAY, "up", tmp_path / "mine.yaml", "--port", "{port}"], tmp_path) as stack:
        stack.wait_for("mine is ready")
        with openai.OpenAI(base_url=f"{stack.url}/v1", api_key="none") as client:
            reply = client.completions.create(
                model="mine", prompt=prompts, temperature=0, max_tokens=24, extra_body={"return_token_ids": True}
            )
    assert [choice.token_ids for choice in reply.choices] == greedy_tokens(stock_python, weights, prompts, 24)
