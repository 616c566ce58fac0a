"""The type of the fused QKV weight in a ModelOpt NVFP4 checkpoint, by what its wildcards exclude."""

from vllm.model_executor.layers.linear import QKVParallelLinear

from serving.in_engine.fake_gpu.layers import HIDDEN, engine_config, modelopt, quant_config, worker_context

EXCLUDED = {
    "q, k and v": [f"*.self_attn.{name}_proj" for name in "qkv"],
    "another layer": [f"*.1.self_attn.{name}_proj" for name in "qkv"],
}


def _weight_type(wildcards):
    quant = quant_config("modelopt_fp4", modelopt("NVFP4", wildcards))
    quant.packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
    layer = QKVParallelLinear(
        HIDDEN, 128, 2, bias=False, quant_config=quant, prefix="model.layers.0.self_attn.qkv_proj"
    )
    return str(layer.weight.dtype)


def observe(_):
    with worker_context(engine_config(linear_backend="marlin")):
        return {name: _weight_type(wildcards) for name, wildcards in EXCLUDED.items()}
