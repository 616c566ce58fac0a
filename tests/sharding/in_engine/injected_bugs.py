"""Sharding bugs that the check must detect. With each, the model loads without an error."""

from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import QKVParallelLinear


def kv_heads_of_the_first_rank():
    """Every rank loads the first KV head, as if the model had only one."""
    build = QKVParallelLinear.__init__

    def build_wrongly(layer, *args, **kwargs):
        build(layer, *args, **kwargs)
        layer.num_kv_head_replicas = layer.tp_size

    QKVParallelLinear.__init__ = build_wrongly


def down_scales_of_the_next_rank():
    load = RoutedExperts._load_w2

    def load_wrongly(layer, *, loaded_weight, tp_rank, **arguments):
        is_scale = loaded_weight.is_floating_point()
        load(layer, loaded_weight=loaded_weight, tp_rank=(tp_rank + is_scale) % layer.moe_config.tp_size, **arguments)

    RoutedExperts._load_w2 = load_wrongly


def blocks_cut_between_ranks():
    """Experts are split evenly, though that cuts through a scale block."""
    from vllm.model_executor.layers.quantization.modelopt import ModelOptNvFp4FusedMoE

    ModelOptNvFp4FusedMoE.intermediate_block_size = 1


def smallest_input_scale():
    """The experts' input scales are reduced to their minimum, which clips."""
    from vllm.model_executor.layers.quantization.utils import flashinfer_fp4_moe

    flashinfer_fp4_moe.amax_for_moe_activation_quant = lambda scales, *_: scales.min()
