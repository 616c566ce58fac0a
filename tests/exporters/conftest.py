import pytest

from testkit.check_runner import CheckRunner
from tests.exporters import manual


@pytest.fixture(scope="session")
def exports(tmp_path_factory):
    """The folder of all exports.

    It holds FAMILY/bf16, FAMILY/FORMAT from the tool, FAMILY/fixture-FORMAT from `random_weights`, and FAMILY/manual.
    """
    root = tmp_path_factory.mktemp("exports")
    manual.run_with_exporters("all_exports", root)
    return root


@pytest.fixture(scope="package")
def check():
    # A generous limit, so that no verdict depends on the machine's load.
    with CheckRunner(remedy_seconds=900) as checks:
        yield checks
