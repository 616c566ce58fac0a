"""Builds the images under names of their own, so that a developer's are left alone."""

import json
from importlib.metadata import version

from serving.catalog.pin import current_pin
from tests.deploy.tools import run

REGISTRY = "patchbay-test"
VERSION = version("vllm-patchbay")
NEWEST, OLDER = current_pin().vllm, current_pin().older_vllm[0]


def kind_of(gpu, variant="text", vllm=None):
    if variant == "omni":
        return f"{gpu}-omni"
    return gpu if vllm in (None, NEWEST) else f"{gpu}-vllm{vllm}"


def reference(kind):
    return f"{REGISTRY}/patchbay:{VERSION}-{kind}"


def make_image(check=True, every_probe=True, **settings):
    settings = {"VARIANT": "text", "VLLM": "", "REGISTRY": REGISTRY} | settings
    if not every_probe:
        settings["PATCHBAY_TEST_PROBE"] = "head-prefix"
    return run("make", "image", *(f"{name}={value}" for name, value in settings.items()), check=check)


def derive(tag, parent, *instructions):
    run("docker", "build", "--tag", tag, "-", input="\n".join([f"FROM {parent}", *instructions]))


def inspect(name):
    return json.loads(run("docker", "inspect", name).stdout)[0]


def in_image(image, program, *arguments, options=(), check=True):
    """Run a program in a container with no network."""
    command = ["docker", "run", "--rm", "--network=none", *options, f"--entrypoint={program}", image, *arguments]
    return run(*command, check=check)
