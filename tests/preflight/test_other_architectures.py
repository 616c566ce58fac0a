"""Sound checkpoints of architectures that no recipe uses must not be blamed for a gap in the stand-ins."""

import pytest

from tests.checkpoints.published import saved_by_transformers
from tests.checkpoints.shards import write_checkpoint

pytestmark = pytest.mark.slow

ARCHITECTURES = {
    "DeepseekV3ForCausalLM": {
        "model_type": "deepseek_v3",
        "first_k_dense_replace": 1,
        "n_routed_experts": 16,
        "topk_method": "noaux_tc",
    },
    "Gemma2ForCausalLM": {"model_type": "gemma2"},
    "GptOssForCausalLM": {"model_type": "gpt_oss"},
    "MixtralForCausalLM": {"model_type": "mixtral"},
    "Qwen3NextForCausalLM": {"model_type": "qwen3_next", "num_experts": 16},
}
CONFIGS = {
    name: {"architectures": [name], "dtype": "bfloat16", "num_hidden_layers": 4, **settings}
    for name, settings in ARCHITECTURES.items()
}


@pytest.fixture(scope="module")
def tensors():
    return dict(zip(CONFIGS, saved_by_transformers(*CONFIGS.values()), strict=True))


@pytest.mark.parametrize("name", CONFIGS)
def test_as_transformers_would_save_it(check, tensors, tmp_path, name):
    assert check(write_checkpoint(tmp_path, CONFIGS[name], tensors[name]), "-tp", "2").findings == []


@pytest.mark.parametrize(
    "repository", ["openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"]
)
def test_on_the_hub(check, repository):
    assert check(repository).verdict == "pass"
