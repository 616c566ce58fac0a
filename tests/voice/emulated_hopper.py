"""Importing this in a stage's worker on the CPU makes it take the paths of a Hopper GPU, with emulated kernels."""

from types import SimpleNamespace

import torch
from vllm_omni.model_executor.models.qwen3_omni import first_frame_decoder

from serving.plugins.hopper.layers import shared_moe
from serving.plugins.hopper.models import qwen3_moe
from serving.plugins.hopper.vllm import step
from serving.plugins.speech import model
from tests.plugins import kernel_emulation, speech_emulation  # noqa: F401 - registers its emulations


class CpuAttention(SimpleNamespace):
    """The fused attention cannot read the CPU's KV cache."""

    def __init__(self, block, **_):
        super().__init__(block=block, kernels=[])

    def __call__(self, positions, hidden, _plans):
        return self.block(positions, hidden)


class WorkerExtension:
    """Only so that `--worker-extension-cls` imports this module."""


def _unpinned_empty(*shape, pin_memory=False, empty=torch.empty, **options):
    return empty(*shape, **options)


kernel_emulation.install()
model.on_hopper = step.on_hopper = lambda: True
shared_moe.PLAIN_BACKENDS, qwen3_moe.GqaAttention = ("CPU",), CpuAttention
first_frame_decoder.supports_talker_first_audio = lambda _: True
torch.cuda.current_device, torch.cuda.Stream.priority_range, torch.empty = lambda: 0, lambda: (0, -1), _unpinned_empty
