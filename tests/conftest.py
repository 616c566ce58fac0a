import uuid

import pytest

from serving.environments.builder import engine_python
from tests.demo_engines import demo_engines, start_demo  # noqa: F401 - fixtures
from tests.fake_vllm import fake_vllm, series  # noqa: F401 - fixtures
from tests.hosts import host_with  # noqa: F401 - a fixture


@pytest.fixture(scope="session", autouse=True)
def _shared_data_folder(tmp_path_factory):
    """For servers that outlive a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATCHBAY_DATA", str(tmp_path_factory.mktemp("data")))
        yield


@pytest.fixture(autouse=True)
def _own_data_folder(_shared_data_folder, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATCHBAY_DATA", str(tmp_path_factory.getbasetemp() / "data" / uuid.uuid4().hex))
        yield


@pytest.fixture(scope="session")
def patched_python():
    return engine_python("text")


@pytest.fixture(scope="session")
def stock_python():
    return engine_python("text", stock=True)


@pytest.fixture(scope="session")
def patched_omni_python():
    return engine_python("omni")


@pytest.fixture(scope="session")
def stock_omni_python():
    return engine_python("omni", stock=True)
