"""The settings of each pinned vLLM release."""

from functools import cache

from serving.catalog.documents import load_document
from serving.catalog.pin import release_folder
from serving.catalog.settings import Settings

RELEASE_FILE = "release.yaml"
MISSING_NAMES_FILE = "missing-names"


class Release(Settings):
    """A release's settings, which override the engine defaults. `cuda` is the version that its wheel was built with."""

    base_image: str
    cuda: tuple[int, int]


@cache
def vllm_release(vllm: str) -> Release:
    return load_document(release_folder(vllm) / RELEASE_FILE, Release)
