"""Which layers of each family are exported, and in which formats."""

RECIPES = {
    "gemma": "gemma-4",
    "llama": "llama-4",
    "glm": "glm-5.3",
    "nemotron": "nemotron-3",
    "qwen3_omni": "qwen3-omni",
}
# The layers that the recipes' checkpoints quantize, by their names in Transformers' classes.
LAYERS = {
    "gemma": r"\.experts\.",
    "llama": r"feed_forward\.(experts|shared_expert)\.",
    "glm": r"\.mlp\.experts\.",
    "nemotron": r"\.mixer\.(experts\.|shared_experts\.|in_proj|out_proj)",
    "qwen3_omni": r"^thinker\.model\.(language_model\.)?layers\..*(\.experts\.|_proj)",
}
# The fixtures imitate these, under the same names in `random_weights` and `formats`.
IMITATED = ("modelopt_nvfp4", "modelopt_fp8", "compressed_int4", "compressed_nvfp4", "compressed_fp8")
# Of the recipes' checkpoints, only one of GLM's is in block FP8.
IMITATIONS = [*((family, storage) for family in LAYERS for storage in IMITATED), ("glm", "block_fp8")]
EXPORTS = [
    *IMITATIONS,
    *((family, storage) for family in ("llama", "glm") for storage in ("modelopt_block_fp8", "compressed_block_fp8")),
]
