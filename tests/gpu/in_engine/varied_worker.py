"""Imported by an engine's worker through `--worker-extension-cls`, so that its dummy weights have varied gains."""

import zlib

import torch
from vllm.model_executor.model_loader import register_model_loader

from testkit.engines.random_worker import RandomLoader


@torch.no_grad()
def vary_gains(model):
    """`fill` leaves norms and gains uniform, so that one could pass for another."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.ndim == 1 and tensor.dtype == torch.bfloat16:
            draw = torch.Generator(tensor.device).manual_seed(zlib.crc32(name.encode()))
            spread = torch.empty_like(tensor).uniform_(0.5, 1.5, generator=draw)
            tensor.copy_(spread * (tensor if name.endswith(("router.scale", "q_norm.weight")) else 1))


@register_model_loader("dummy")
class VariedLoader(RandomLoader):
    def load_weights(self, model, model_config):
        super().load_weights(model, model_config)
        vary_gains(model)


class Extension:
    pass
