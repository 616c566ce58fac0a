"""Imported by each engine's worker, stock or patched, through `--worker-extension-cls`."""

from vllm.model_executor.layers.fused_moe.layer import MoERunner
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

from testkit.layers.random_weights import fill


@register_model_loader("dummy")
class RandomLoader(DummyModelLoader):
    def load_weights(self, model, model_config):
        fill(model)


def _routers(worker):
    return [module.router for module in worker.get_model().modules() if isinstance(module, MoERunner)]


class RouterRecorder:
    """Records the experts chosen in batches that run outside CUDA graphs. It has no cost until it is enabled."""

    def watch_routers(self):
        self.routed = [[] for _ in _routers(self)]
        for router, seen in zip(_routers(self), self.routed, strict=True):
            router.set_capture_fn(lambda experts, seen=seen: seen.extend(experts.tolist()))

    def routed_experts(self):
        for router in _routers(self):
            router.set_capture_fn(None)
        return {"experts": _routers(self)[0].global_num_experts, "layers": self.routed}
