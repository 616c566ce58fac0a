import pytest

from testkit.check_runner import CheckRunner
from testkit.checkpoints.published_headers import header_only_copy


@pytest.fixture(scope="package")
def check():
    # A generous limit, so that no verdict depends on the machine's load.
    with CheckRunner(remedy_seconds=900) as checks:
        yield checks


@pytest.fixture(scope="session")
def header_only(tmp_path_factory):
    """Returns the folder of a published checkpoint's header-only copy."""
    root = tmp_path_factory.mktemp("header-only")
    return lambda checkpoint: str(header_only_copy(checkpoint, root))
