"""The dry load's stand-ins: vLLM believes that it has a GPU, and its tensors have shapes but no data.

| Module | Stands in for |
|---|---|
| `host` | The target image: its libraries and its home folder. No network |
| `driver` | `libcuda`, NVML, `torch.cuda` and Triton's driver |
| `tensors`, `contents`, `tables` | Device memory, what it holds, and its allocator |
| `kernels`, `flashinfer`, `humming` | The compiled kernels that rearrange weights |
| `cluster` | The other ranks |
| `frontend` | The model registry's child process, and the tokenizer of a checkpoint that has none |

`made_up` records each answer of theirs that is not a real GPU's.
"""

from typing import Any

from serving.in_engine.fake_gpu.meta import simulated_values


class StandInGapError(Exception):
    """The stand-ins cannot do what was asked. This says nothing about the deployment."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        simulated_values.gaps.append(str(self))


def constant(value: object) -> Any:
    return lambda *_, **__: value
