"""The upstream releases that this distribution is built on."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

from serving.catalog.documents import Document, load_document
from serving.catalog.paths import CONFIGS, PATCHES
from serving.errors import UsageError

Variant = Literal["text", "omni"]
VERSION = re.compile(r"\d+\.\d+\.\d+[a-z0-9.]*")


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
    """The pinned versions. `vllm` runs the text recipes. A `vllm` argument of None means the variant's default."""

    vllm: str
    vllm_omni: str
    omni_vllm: str

    @property
    def older_vllm(self) -> tuple[str, ...]:
        return self.vllm_versions()[1:]

    def vllm_versions(self, variant: Variant = "text") -> tuple[str, ...]:
        """Return the vLLM releases that this variant can be built on, its default first."""
        return (self.omni_vllm,) if variant == "omni" else tuple(dict.fromkeys((self.vllm, self.omni_vllm)))

    def vllm_for(self, variant: Variant, vllm: str | None = None) -> str:
        versions = self.vllm_versions(variant)
        if vllm is not None and vllm not in versions:
            raise UsageError(f"The {variant} engine runs on vLLM {' or '.join(versions)}, not on {vllm}.")
        return vllm or versions[0]

    def engines(self) -> list[tuple[Variant, str]]:
        """Every variant and vLLM release that has a lock."""
        variants: tuple[Variant, ...] = ("text", "omni")
        return [(variant, vllm) for variant in variants for vllm in self.vllm_versions(variant)]

    def upstreams(self, variant: Variant, vllm: str | None = None) -> tuple[Upstream, ...]:
        base = Upstream("vllm", self.vllm_for(variant, vllm))
        return (base, Upstream("vllm-omni", self.vllm_omni)) if variant == "omni" else (base,)

    def all_upstreams(self) -> list[Upstream]:
        """Return one upstream for each patch series."""
        return list(dict.fromkeys(upstream for engine in self.engines() for upstream in self.upstreams(*engine)))

    def lock_file(self, variant: Variant, vllm: str | None = None) -> Path:
        return release_folder(self.vllm_for(variant, vllm)) / f"{variant}.txt"


def pin_file() -> Path:
    return CONFIGS / "engine" / "pin.yaml"


def release_folder(vllm: str) -> Path:
    return CONFIGS / "engine" / f"vllm-{vllm}"


@cache
def current_pin() -> Pin:
    return load_document(pin_file(), Pin)
