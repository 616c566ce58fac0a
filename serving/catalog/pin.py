"""The upstream releases that this distribution is built on."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from serving.catalog.documents import Document, load_document
from serving.catalog.paths import CONFIGS, PATCHES

Variant = Literal["text", "omni"]


@dataclass(frozen=True)
class Upstream:
    """One patched distribution at one version."""

    name: str
    version: str

    @property
    def package(self) -> str:
        return self.name.replace("-", "_")

    @property
    def patch_folder(self) -> Path:
        return PATCHES / f"{self.name}-{self.version}"


class Pin(Document):
    vllm: str
    vllm_omni: str

    def upstreams(self, variant: Variant) -> tuple[Upstream, ...]:
        vllm = Upstream("vllm", self.vllm)
        return (vllm, Upstream("vllm-omni", self.vllm_omni)) if variant == "omni" else (vllm,)

    def lock_file(self, variant: Variant) -> Path:
        return CONFIGS / "engine" / f"vllm-{self.vllm}" / f"{variant}.txt"


@cache
def current_pin() -> Pin:
    return load_document(CONFIGS / "engine" / "pin.yaml", Pin)
