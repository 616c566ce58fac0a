"""The dry load's fake GPU: vLLM detects a GPU, and its tensors have shapes but no data.

| Module | Fakes |
|---|---|
| `host` | The target image: its libraries and its home folder. No network |
| `driver` | `libcuda`, NVML, `torch.cuda` and Triton's driver |
| `tensors`, `contents`, `index_tables` | Device memory, its contents and its allocator |
| `kernels`, `flashinfer`, `humming` | The compiled kernels that rearrange weights |
| `distributed` | The other ranks |
| `frontend` | The model registry's subprocess, and the tokenizer of a checkpoint that has none |

`simulated_values` records where they returned a value that a real GPU might not.
"""

from typing import Any

from serving.in_engine.fake_gpu.meta import simulated_values


class NotSimulatedError(Exception):
    """The fake GPU does not support an operation. This says nothing about the deployment."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        simulated_values.unsupported.append(str(self))


def constant(value: object) -> Any:
    return lambda *_, **__: value
