import pytest

from tests.deploy.bases import fake_valkey_image, python_base, seeded
from tests.deploy.images import NEWEST, REGISTRY, make_image
from tests.deploy.tools import docker_environment, run
from tests.mock_hub import hub  # noqa: F401 - a fixture


@pytest.fixture(scope="session")
def docker():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in docker_environment().items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def base(docker):
    """The base of the test images. They are removed afterwards; Docker's build cache keeps their layers."""
    yield python_base()
    listed = run("docker", "images", f"{REGISTRY}/patchbay", "--format={{.Repository}}:{{.Tag}}").stdout.split()
    run("docker", "rmi", *listed, check=False)


@pytest.fixture(scope="session")
def gateway_image(base):
    make_image(GPU="gateway", PYTHON_BASE=base)


@pytest.fixture(scope="session")
def valkey_image(base):
    return fake_valkey_image(base)


@pytest.fixture(scope="session")
def cpu_base(base):
    return seeded(base, NEWEST)


@pytest.fixture(scope="session")
def cpu_images(gateway_image, cpu_base):
    make_image(probe="", GPU="cpu", PYTHON_BASE=cpu_base)
