import pytest

from testkit.checking import Checks
from testkit.checkpoints.published import twin_of


@pytest.fixture(scope="package")
def check():
    # So that no verdict depends on how busy the machine is.
    with Checks(remedy_seconds=900) as checks:
        yield checks


@pytest.fixture(scope="session")
def twin(tmp_path_factory):
    """The folder of a published checkpoint's header-only twin."""
    root = tmp_path_factory.mktemp("twins")
    return lambda checkpoint: str(twin_of(checkpoint, root))
