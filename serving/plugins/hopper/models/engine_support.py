"""The engine settings under which attention may bypass vLLM's own call."""

from typing import Any

from serving.plugins.hopper.layers.support import require


def require_supported_engine(config: Any) -> None:
    parallel = config.parallel_config
    only_tensor_parallel = parallel.world_size_across_dp == parallel.tensor_parallel_size
    require(
        only_tensor_parallel and parallel.decode_context_parallel_size == 1, "pipeline, data or context parallelism"
    )
    require(config.kernel_config.linear_backend == "auto", "an explicit --linear-backend")
    require(config.lora_config is None, "LoRA")
    require(config.kv_transfer_config is None, "a KV connector")
    require(not config.cache_config.kv_sharing_fast_prefill, "KV-sharing fast prefill")
