"""Builds and publishes the images, for `make image` and `make push`. Settings come from the environment."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from serving.catalog.gpus import CPU, all_gpus, find_gpu
from serving.catalog.pin import Variant, current_pin
from serving.errors import PatchbayError, UsageError
from serving.patching.series import read_series

ROOT = Path(__file__).resolve().parent.parent
VERSION: str = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
PYTHON_BASE = "python:3.12-slim-bookworm"
GATEWAY = "gateway"
VARIANTS: tuple[Variant, ...] = ("text", "omni")
_PRINT_VLLM = "from importlib.metadata import version; print(version('vllm'))"


def base_variable(vllm: str) -> str:
    """Return the name of the variable that sets one release's base image. It overrides BASE."""
    return f"BASE_{vllm.replace('.', '_')}"


@dataclass(frozen=True)
class Image:
    """`kind` is a GPU's name, or `gateway`. If `vllm` is None, a user's base image decides the release."""

    kind: str
    variant: Variant = "text"
    vllm: str | None = None

    @property
    def release(self) -> str:
        return current_pin().vllm_for(self.variant, self.vllm)

    @property
    def is_older_release(self) -> bool:
        return self.release != current_pin().vllm_for(self.variant)

    @property
    def suffix(self) -> str:
        variant = "-omni" if self.variant == "omni" else ""
        return f"{self.kind}{variant}{f'-vllm{self.release}' if self.is_older_release else ''}"

    @property
    def name(self) -> str:
        return f"patchbay:{VERSION}-{self.suffix}"

    def reference(self, settings: Mapping[str, str]) -> str:
        registry = settings.get("REGISTRY", "").rstrip("/")
        if not re.fullmatch(r"([\w.-]+(:\d+)?(/[a-z0-9._-]+)*)?", registry):
            raise UsageError(f"REGISTRY is a host and a path, such as registry.example.com/team, not '{registry}'.")
        return f"{registry}/{self.name}" if registry else self.name

    def build_command(self, settings: Mapping[str, str]) -> list[str]:
        arguments = {"REVISION": _revision()}
        if self.kind in (CPU, GATEWAY):
            arguments["BASE"] = settings.get("PYTHON_BASE") or PYTHON_BASE
        elif base := settings.get(base_variable(self.release)) or settings.get("BASE"):
            arguments["BASE"] = base
        if self.kind != GATEWAY:
            arguments |= self._engine_arguments(arguments.get("BASE"))
            if probe := settings.get("PATCHBAY_TEST_PROBE"):
                arguments["PROBE"] = probe
        file = "docker/gateway.Dockerfile" if self.kind == GATEWAY else "docker/Dockerfile"
        flags = (f"--build-arg={name}={value}" for name, value in arguments.items())
        return ["docker", "build", "--file", file, "--tag", self.reference(settings), *flags, "."]

    def _engine_arguments(self, base: str | None) -> dict[str, str]:
        arguments = {"GPU": self.kind, "VARIANT": self.variant, "VLLM_FROM": "lock" if self.kind == CPU else "base"}
        pin, vllm = current_pin(), self.release
        if base and self.kind != CPU and self.variant == "text" and self.vllm is None:
            # The labels name the release and its patches, so read the base's version first.
            vllm = _vllm_in(base)
            if vllm not in pin.vllm_versions():
                return arguments  # the build reports the unsupported version
            if vllm != self.release:
                print(f"{base} has vLLM {vllm}, so {self.name} will have that and not {self.release}.", file=sys.stderr)
        series = (read_series(upstream.patch_folder) for upstream in pin.upstreams(self.variant, vllm))
        patches = ",".join(patch.name for patches in series for patch in patches)
        return arguments | {"VLLM_VERSION": vllm, "PATCHES": patches}


def _vllm_in(base: str) -> str:
    command = ["docker", "run", "--rm", "--network=none", "--entrypoint=python3", base, "-c", _PRINT_VLLM]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout.strip().partition("+")[0]


def _revision() -> str:
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return "unknown"
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout.strip() or "unknown"


def chosen_image(settings: Mapping[str, str]) -> Image:
    kind, wanted = settings.get("GPU", ""), settings.get("VARIANT", "").lower() or "text"
    if not kind:
        raise UsageError(f"Name the image: make image GPU={'|'.join([*all_gpus(), GATEWAY])}")
    variant = next((variant for variant in VARIANTS if variant == wanted), None)
    if variant is None:
        raise UsageError(f"VARIANT is {' or '.join(VARIANTS)}, not '{wanted}'.")
    if kind.lower() == GATEWAY:
        return Image(GATEWAY)
    vllm = settings.get("VLLM", "").removeprefix("v")
    return Image(find_gpu(kind).name, variant, current_pin().vllm_for(variant, vllm) if vllm else None)


def images_to_push(settings: Mapping[str, str]) -> list[Image]:
    """Return every image, or if GPU is set only that GPU's and the gateway's, which are all that a deployment pulls."""
    if not settings.get("REGISTRY"):
        raise UsageError("Name the registry: make push REGISTRY=registry.example.com/team")
    if settings.get("GPU") or settings.get("VLLM"):
        return list(dict.fromkeys([Image(GATEWAY), chosen_image(settings)]))
    gpus = [name for name in all_gpus() if name != CPU]
    engines = [*((variant, None) for variant in VARIANTS), *(("text", vllm) for vllm in current_pin().older_vllm)]
    return [Image(GATEWAY), Image(CPU), *(Image(gpu, variant, vllm) for gpu in gpus for variant, vllm in engines)]


def _docker(command: list[str]) -> None:
    # With this set, Docker reports a missing BuildKit instead of falling back to its legacy builder.
    if subprocess.run(command, cwd=ROOT, env=os.environ | {"DOCKER_BUILDKIT": "1"}, check=False).returncode:
        raise PatchbayError(f"docker {command[1]} failed; it gives the cause above.")


def main(action: str, settings: Mapping[str, str]) -> None:
    images = images_to_push(settings) if action == "push" else [chosen_image(settings)]
    if not shutil.which("docker"):
        raise PatchbayError("Building an image needs Docker.")
    # All are built first, so that a failing probe leaves no release half published.
    for image in images:
        _docker(image.build_command(settings))
        print(f"Built {image.reference(settings)}", flush=True)
    if action == "push":
        for image in images:
            _docker(["docker", "push", image.reference(settings)])


if __name__ == "__main__":
    try:
        main(sys.argv[1], os.environ)
    except PatchbayError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
