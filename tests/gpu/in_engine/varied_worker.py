"""A `--worker-extension-cls` that gives the dummy weights' norms and gains distinct values."""

import zlib

import torch
from vllm.model_executor.model_loader import register_model_loader

from testkit.engines.random_worker import RandomLoader


@torch.no_grad()
def vary_gains(model):
    """`fill` leaves norms and gains uniform, which would hide two of them being swapped."""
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
