"""What Patchbay knows of each pinned vLLM release."""

import json
from functools import cache

from pydantic import Field

from serving.catalog.documents import load_document
from serving.catalog.pin import release_folder
from serving.catalog.settings import Settings

RELEASE_FILE = "release.yaml"
DROPPED_FILE = "dropped.json"


class Release(Settings):
    """Its options and environment lie over the engine defaults.

    `cuda` is the version that its wheel was built with.
    `translations` gives a dropped option's successor, or None if it can be left out.
    """

    base_image: str
    cuda: tuple[int, int]
    translations: dict[str, str | None] = Field(default_factory=dict)


@cache
def vllm_release(vllm: str) -> Release:
    return load_document(release_folder(vllm) / RELEASE_FILE, Release)


@cache
def dropped_options(vllm: str) -> dict[str, str]:
    """Each `OPTION[.KEY...][=CHOICE]` that this release refuses, with the newest pinned release that takes it."""
    file = release_folder(vllm) / DROPPED_FILE
    return dict(json.loads(file.read_text())) if file.exists() else {}
