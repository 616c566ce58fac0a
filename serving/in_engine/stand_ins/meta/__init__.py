"""The dry load's stand-ins: vLLM believes that it has a GPU, and its tensors have shapes but no data.

| Module | Stands in for |
|---|---|
| `host` | The target image: its libraries and its home folder. No network |
| `driver` | `libcuda`, NVML, `torch.cuda` and Triton's driver |
| `tensors`, `contents`, `tables` | Device memory, what it holds, and its allocator |
| `kernels`, `humming` | The compiled kernels that rearrange weights |
| `cluster` | The other ranks |
| `frontend` | The tokenizer, the media processor and the model registry's child process |
"""

from typing import Any


class StandInGapError(Exception):
    """The stand-ins cannot do what was asked. This says nothing about the deployment."""


def constant(value: object) -> Any:
    return lambda *_, **__: value
