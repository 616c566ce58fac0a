"""Whether one request's media can corrupt another request through the multimodal caches."""

from typing import Any
from unittest import mock

from serving.in_engine.fake_gpu.layers import engine_config
from serving.in_engine.probes import ProbeFinding, combine_cases, probe


@probe("media-uuid", "Two different images with the same `uuid` share one cache entry")
def media_uuid() -> ProbeFinding:
    from PIL import Image
    from vllm.multimodal.parse import MultiModalDataParser
    from vllm.renderers import renderer_from_config

    renderer = renderer_from_config(engine_config())
    processor = mock.Mock(apply=lambda inputs, _: inputs.get_mm_hashes("model", "blake3")["image"])
    processor.info.parse_mm_data = MultiModalDataParser().parse_mm_data
    processor.info.ctx.get_mm_config().mm_hasher_algorithm = "blake3"
    renderer.get_mm_processor = lambda: processor
    renderer._mm_req_counter = renderer._mm_timing_registry = mock.Mock()

    def key(colour: str | None) -> Any:
        image = colour and Image.new("RGB", (4, 4), colour)
        return renderer._process_multimodal([1], {"image": [image]}, {"image": ["mine"]}, None)

    red = key("red")
    problems = {
        "the uuid alone": None if key(None) == red else "does not find its image",
        "another image": None if key("blue") != red else "has the first one's cache key",
    }
    return combine_cases(problems, "has the right cache key")


@probe("media-after-refusal", "After a request is rejected, the next one with the same media fails")
def media_after_refusal() -> ProbeFinding:
    from vllm.config import MultiModalConfig, ParallelConfig
    from vllm.multimodal import MULTIMODAL_REGISTRY, cache
    from vllm.multimodal.inputs import MultiModalKwargsItem

    config = mock.Mock(parallel_config=ParallelConfig())
    config.model_config.get_multimodal_config.return_value = MultiModalConfig()
    factory = cache if hasattr(cache, "processor_cache_from_config") else MULTIMODAL_REGISTRY
    with mock.patch.object(MULTIMODAL_REGISTRY, "supports_multimodal_inputs", create=True):
        sender = factory.processor_cache_from_config(config)
    processed: Any = MultiModalKwargsItem.dummy(), []
    sender.get_and_update_item(processed, "image")  # this request is rejected before it reaches the engine
    item, _ = sender.get_and_update_item(processed, "image")
    return combine_cases(
        {"the next request": "is sent without the image" if item is None else None}, "carries the image"
    )
