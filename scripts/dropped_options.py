"""Writes the options that each pinned vLLM release refuses and an older one takes."""

import json
from functools import cache

from serving.catalog.pin import current_pin, release_folder
from serving.catalog.releases import DROPPED_FILE
from serving.engine.remote import ask_engine
from serving.environments.building import engine_python


@cache
def accepted_by(vllm: str) -> set[str]:
    return set(ask_engine(engine_python(vllm=vllm), "accepted", None))


def dropped_between(old: set[str], new: set[str]) -> set[str]:
    """A key or a choice counts only where the new release lists others: the option may be gone, or take anything."""
    listed = set(map(_listed_under, new))
    return {setting for setting in old - new if _listed_under(setting) in listed}


def _listed_under(setting: str) -> str:
    return "".join(setting.partition("=")[:2] if "=" in setting else setting.rpartition(".")[:2])


def dropped_by(vllm: str) -> dict[str, str]:
    versions = current_pin().vllm_versions()
    oldest_first = reversed(versions[versions.index(vllm) + 1 :])
    return {name: old for old in oldest_first for name in dropped_between(accepted_by(old), accepted_by(vllm))}


def main() -> None:
    for vllm in current_pin().vllm_versions()[:-1]:
        (release_folder(vllm) / DROPPED_FILE).write_text(json.dumps(dropped_by(vllm), indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
