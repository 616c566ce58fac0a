"""The files that define a pin: a release's settings and locks, and `pin.yaml`."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from serving.catalog.pin import Pin, Variant, current_pin, pin_file, release_folder
from serving.catalog.releases import MISSING_NAMES_FILE, RELEASE_FILE
from serving.environments.builder import ReportProgress, compile_lock


def prepare_release_folder(folder: Path, variant: Variant, source: str, target: Pin, report: ReportProgress) -> None:
    """Write the settings and locks of the new release into `folder`. Files already prepared for it are kept."""
    vllm = target.vllm_for(variant)
    folder.mkdir(parents=True)
    settings = (release_folder(source) / RELEASE_FILE).read_text()
    (folder / RELEASE_FILE).write_text(re.sub(rf"(?m)^(base-image: .*){re.escape(source)}", rf"\g<1>{vllm}", settings))
    shutil.copy(release_folder(source) / MISSING_NAMES_FILE, folder)
    if release_folder(vllm).exists():
        shutil.copytree(release_folder(vllm), folder, dirs_exist_ok=True)
    # A text recipe may run on vllm-omni's release too.
    variants: set[Variant] = {variant, "text"}
    for each in sorted(variants):
        required = [f"vllm[audio]=={vllm}", *[f"vllm-omni=={target.vllm_omni}", "silero-vad"] * (each == "omni")]
        requirements, lock = folder / f"{each}.in", folder / f"{each}.txt"
        if not (requirements.exists() and set(required) <= set(requirements.read_text().split())):
            requirements.write_text("".join(f"{line}\n" for line in required))
            lock.unlink(missing_ok=True)
        if not lock.exists():
            report(f"Locking the {each} engine on vLLM {vllm}.")
            # Seeded with the previous lock, so that uv keeps every version that is still compatible.
            shutil.copy(current_pin().lock_file(each, source if each == "text" else None), lock)
            compile_lock(requirements, lock)


def replace_pin(target: Pin) -> None:
    """Write `pin.yaml`, and delete the series and locks that only the previous pin used."""
    previous, text = current_pin(), pin_file().read_text()
    for key, version in target.model_dump(by_alias=True).items():
        text = re.sub(rf"(?m)^{key}: \S+", f"{key}: {version}", text)
    pin_file().write_text(text)
    current_pin.cache_clear()
    for variant, vllm in set(previous.engines()) - set(target.engines()):
        for suffix in (".in", ".txt"):
            previous.lock_file(variant, vllm).with_suffix(suffix).unlink()
    for folder in set(_folders(previous)) - set(_folders(target)):
        shutil.rmtree(folder)


def _folders(pin: Pin) -> Iterable[Path]:
    return [*map(release_folder, pin.vllm_versions()), *(upstream.patch_folder for upstream in pin.all_upstreams())]
