"""The valid deployments of the breadth benchmark."""

from dataclasses import dataclass

from testkit.checkpoints import formats
from testkit.checkpoints.faults import SampleDeployment

FORMATS = {
    "BF16": None,
    "FP8, blocks": formats.BLOCK_FP8,
    "FP8, ModelOpt": formats.MODELOPT_FP8,
    "FP8, compressed-tensors": formats.COMPRESSED_FP8,
    "NVFP4, ModelOpt": formats.MODELOPT_NVFP4,
    "NVFP4, compressed-tensors": formats.COMPRESSED_NVFP4,
    "NVFP4, weights only": formats.MODELOPT_W4A16,
    "MXFP4": formats.COMPRESSED_MXFP4,
    "AWQ": formats.AWQ,
    "GPTQ": formats.GPTQ,
}
BF16, BLOCKS, FP8, CT_FP8, NVFP4, CT_NVFP4, W4A16, MXFP4, AWQ, GPTQ = FORMATS
H200, B200, RTX5090 = "h200", "b200", "rtx5090"
# Of TRT-LLM's and Marlin's kernels, as in vLLM's mxfp4_round_up_hidden_size_and_intermediate_size.
MXFP4_TILE = (128, 256)


@dataclass(frozen=True)
class ValidDeployment:
    """`kept` matches the layers that such exports leave in BF16, beyond the usual ones.

    `expert_tile` holds the multiples to which the GPU's backend pads an expert's intermediate and hidden sizes.
    """

    architecture: str
    storage: str
    gpu: str
    flags: str = ""
    kept: str | None = None
    expert_tile: tuple[int, int] | None = None

    def __str__(self) -> str:
        return f"{self.architecture} in {self.storage} on {self.gpu} {self.flags}".strip()

    def sample(self) -> SampleDeployment:
        return SampleDeployment.of(self.architecture, FORMATS[self.storage], self.gpu, self.flags, self.kept)


VALID_DEPLOYMENTS = [
    ValidDeployment(*row)
    for row in [
        ("llama", BF16, H200),
        ("llama", FP8, B200, "--kv-cache-dtype fp8"),
        ("llama", NVFP4, RTX5090),
        ("llama", AWQ, H200, "-tp 2"),
        ("mistral", GPTQ, RTX5090),
        ("mistral", CT_FP8, H200),
        ("qwen2", AWQ, RTX5090),
        ("qwen2", GPTQ, B200),
        ("qwen3", BLOCKS, H200),
        ("qwen3", CT_NVFP4, B200),
        ("qwen3", MXFP4, RTX5090),
        ("gemma2", BF16, B200),
        ("gemma2", CT_FP8, RTX5090),
        ("phi3", BF16, RTX5090),
        ("phi3", GPTQ, H200),
        ("granite", BF16, B200, "-tp 2"),
        ("granite", CT_FP8, H200),
        ("olmo3", BF16, H200),
        ("glm4", BF16, RTX5090),
        ("glm4", AWQ, B200),
        ("cohere2", BF16, H200, "-pp 2"),
        ("mixtral", BF16, B200, "-tp 2"),
        ("mixtral", AWQ, H200),
        ("mixtral", CT_FP8, RTX5090),
        ("qwen2-moe", BF16, RTX5090),
        ("qwen2-moe", GPTQ, H200),
        ("qwen3-moe", BLOCKS, B200),
        ("qwen3-moe", NVFP4, H200),
        ("qwen3-moe", W4A16, B200),
        ("qwen3-moe", W4A16, RTX5090),
        ("qwen3-moe", GPTQ, RTX5090),
        ("qwen3-moe", MXFP4, B200),
        ("deepseek-v2", BF16, RTX5090),
        ("deepseek-v2", CT_FP8, H200),
        ("deepseek-v3", BLOCKS, H200, "-tp 8"),
        ("deepseek-v3", NVFP4, B200, "-tp 4 -ep", "self_attn"),
        ("deepseek-v3", AWQ, H200, "", "kv_a_proj_with_mqa|q_a_proj"),
        ("deepseek-v3.2", BLOCKS, H200),
        ("deepseek-v3.2", NVFP4, B200, "", "self_attn"),
        ("glm4-moe", CT_FP8, H200, "-tp 4"),
        ("glm4-moe", CT_NVFP4, RTX5090),
        ("gpt-oss", MXFP4, H200),
        ("gpt-oss", MXFP4, B200, "", None, MXFP4_TILE),
        ("gpt-oss", MXFP4, RTX5090, "", None, MXFP4_TILE),
        ("gpt-oss", BF16, H200, "-tp 2"),
        ("minimax-m2", BLOCKS, H200, "-tp 4"),
        ("minimax-m2", NVFP4, B200, "", "self_attn"),
        ("olmoe", BF16, B200),
        ("granite-moe", BF16, RTX5090),
        ("qwen3-next", BF16, H200),
        ("qwen3-next", BLOCKS, B200),
        ("qwen3-next", NVFP4, RTX5090, "", "linear_attn|self_attn"),
        ("nemotron-h", BF16, B200),
        ("nemotron-h", FP8, H200),
        ("granite-hybrid", BF16, B200),
        ("falcon-h1", BF16, RTX5090),
        ("lfm2", BF16, H200),
        ("qwen2.5-vl", BF16, B200),
        ("qwen2.5-vl", AWQ, RTX5090),
        ("qwen3-vl", BLOCKS, RTX5090),
        ("qwen3-vl-moe", BF16, H200),
        ("qwen3-vl-moe", CT_NVFP4, B200),
        ("qwen3.5", BF16, RTX5090),
        ("qwen3.5", BLOCKS, H200),
        ("qwen3.5-moe", BLOCKS, H200),
        ("qwen3.5-moe", CT_NVFP4, B200, "", "linear_attn"),
        ("qwen3.5-moe", GPTQ, RTX5090, "", "_attn|shared_expert"),
        ("gemma3", BF16, H200),
        ("gemma3", CT_FP8, B200),
        ("gemma4", BF16, RTX5090),
        ("gemma4", CT_FP8, H200),
        ("llama4", BF16, B200),
        ("llama4", CT_FP8, H200, "-tp 2", "self_attn"),
        ("mistral3", BF16, B200),
        ("mistral3", CT_FP8, RTX5090),
        ("llava", BF16, H200),
    ]
]
