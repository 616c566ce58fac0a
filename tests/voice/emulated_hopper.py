"""Gives a stage on the CPU the Hopper code predictor and code2wav, with emulated kernels."""

import torch

from serving.plugins.speech import model
from tests.plugins import kernel_emulation, speech_emulation  # noqa: F401 - registers its emulations


class WorkerExtension:
    """Only so that `--worker-extension-cls` imports this module."""


kernel_emulation.install()
model.on_hopper, torch.cuda.current_device = lambda: True, lambda: 0
