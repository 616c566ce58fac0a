"""Builds the images under a separate registry name, so that a developer's images are not overwritten."""

import json
from importlib.metadata import version

from serving.catalog.pin import current_pin
from tests.deploy.tools import run

REGISTRY = "patchbay-test"
VERSION = version("vllm-patchbay")
NEWEST, OLDER = current_pin().vllm, current_pin().older_vllm[0]
# The one probe that the GPU images run while they build. The cpu image runs them all, which takes minutes.
PROBE = "head-prefix"


def kind_of(gpu, variant="text", vllm=None):
    if variant == "omni":
        return f"{gpu}-omni"
    return gpu if vllm in (None, NEWEST) else f"{gpu}-vllm{vllm}"


def reference(kind):
    return f"{REGISTRY}/patchbay:{VERSION}-{kind}"


def make_image(check=True, probe=PROBE, **settings):
    """Run `make image`. With an empty `probe`, the build runs every probe, as a user's does."""
    settings = {"VARIANT": "text", "VLLM": "", "REGISTRY": REGISTRY, "PATCHBAY_TEST_PROBE": probe} | settings
    return run("make", "image", *(f"{name}={value}" for name, value in settings.items()), check=check)


def derive(tag, parent, *instructions):
    run("docker", "build", "--tag", tag, "-", input="\n".join([f"FROM {parent}", *instructions]))


def inspect(name):
    return json.loads(run("docker", "inspect", name).stdout)[0]


def in_image(image, program, *arguments, options=(), check=True):
    """Run a program in a container with no network."""
    command = ["docker", "run", "--rm", "--network=none", *options, f"--entrypoint={program}", image, *arguments]
    return run(*command, check=check)
