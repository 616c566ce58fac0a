import os

import httpx2
import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import plan_launch
from serving.catalog.recipes import load_recipe
from testkit.terminal import running_stack
from tests.gateway.browser import chromium, page  # noqa: F401 - fixtures
from tests.gateway.conftest import cleanup, new_port, serve  # noqa: F401 - fixtures


@pytest.fixture(scope="session")
def omni(patched_omni_python, tmp_path_factory, pytestconfig):
    """A client of vllm-omni's API server, with the options of the recipe."""
    arguments = plan_launch(load_recipe("qwen3-omni"), find_gpu("h200")).arguments
    command = [patched_omni_python, "-m", "tests.voice.omni_server", "{port}", *arguments]
    environment = os.environ | dict(plan_launch(load_recipe("demo"), find_gpu("cpu")).env)
    with running_stack(command, tmp_path_factory.mktemp("omni"), environment, pytestconfig.rootpath) as stack:
        stack.wait_for("Uvicorn running")
        with httpx2.Client(base_url=stack.url, timeout=60) as client:
            yield client
