import pytest

from testkit.check_runner import CheckRunner
from testkit.checkpoints.published_headers import header_only_copy


@pytest.fixture(scope="package")
def check():
    # So that no verdict depends on how busy the machine is.
    with CheckRunner(remedy_seconds=900) as checks:
        yield checks


@pytest.fixture(scope="session")
def twin(tmp_path_factory):
    """The folder of a published checkpoint's header-only twin."""
    root = tmp_path_factory.mktemp("twins")
    return lambda checkpoint: str(header_only_copy(checkpoint, root))
