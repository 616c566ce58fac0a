"""The GPU types that Patchbay supports, and their presets."""

import re
from functools import cache

from pydantic import Field

from serving.catalog.documents import Document, load_document
from serving.catalog.paths import CONFIGS
from serving.catalog.settings import Settings
from serving.catalog.suggestions import suggest
from serving.errors import UsageError

CPU = "cpu"


class CardSpec(Document):
    """The device properties under `card` in a GPU file, as the driver reports them."""

    device_name: str
    capability: tuple[int, int]
    memory_mib: int
    multiprocessors: int


class PtxKernel(Document):
    """A kernel that vLLM's wheel ships only as PTX for this GPU. `recipes` and `options` select its users, else all."""

    name: str
    recipes: tuple[str, ...] = ()
    options: dict[str, str] = Field(default_factory=dict)

    @property
    def is_for_every_model(self) -> bool:
        return not self.recipes and not self.options


class GpuFile(Settings):
    card: CardSpec | None = None
    also: dict[str, CardSpec] = Field(default_factory=dict)
    layouts_of: str | None = None
    ptx_kernels: tuple[PtxKernel, ...] = ()


class Gpu(Settings):
    """A GPU's presets. `name` keys recipes and images; `card` is None for the CPU.

    A recipe with no entry for this GPU uses its entry for `layouts_of`.
    """

    name: str
    card: CardSpec | None = None
    layouts_of: str | None = None
    ptx_kernels: tuple[PtxKernel, ...] = ()

    def with_memory(self, memory_mib: int) -> "Gpu":
        card = self.card and self.card.model_copy(update={"memory_mib": memory_mib})
        return self.model_copy(update={"card": card})


@cache
def _by_spelling() -> dict[str, Gpu]:
    gpus = {}
    paths = sorted((CONFIGS / "gpus").glob("*.yaml"))
    for path in paths:
        file = load_document(path, GpuFile)
        if file.layouts_of and file.layouts_of not in (names := [other.stem for other in paths]):
            raise UsageError(f"{path}: layouts-of names no GPU. {suggest(file.layouts_of, names)}")
        for spelling, card in {path.stem: file.card, **file.also}.items():
            gpus[spelling] = Gpu(name=path.stem, card=card, **file.model_dump(exclude={"card", "also"}))
    return gpus


def all_gpus() -> dict[str, Gpu]:
    return {name: gpu for name, gpu in _by_spelling().items() if name == gpu.name}


def find_gpu(name: str) -> Gpu:
    """Look a GPU up however it is spelt: `b200`, `B200`, `RTX 5090`, `NVIDIA H100`."""
    spelling = re.sub(r"nvidia|geforce|[^a-z0-9]", "", name.lower())
    if gpu := _by_spelling().get(spelling):
        return gpu
    raise UsageError(f"Unknown GPU '{name}'. {suggest(spelling, _by_spelling())}")


def gpu_with_capability(capability: tuple[int, int]) -> Gpu | None:
    return next((gpu for gpu in all_gpus().values() if gpu.card and gpu.card.capability == capability), None)
