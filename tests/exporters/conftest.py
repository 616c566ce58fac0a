import pytest

from testkit.check_runner import CheckRunner
from tests.exporters import manual


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """Holds FAMILY/bf16, FAMILY/FORMAT from the tool, FAMILY/fixture-FORMAT from `peaked`, and FAMILY/manual."""
    root = tmp_path_factory.mktemp("exports")
    manual.run_with_exporters("exporting", root)
    return root


@pytest.fixture(scope="package")
def check():
    # So that no verdict depends on how busy the machine is.
    with CheckRunner(remedy_seconds=900) as checks:
        yield checks
