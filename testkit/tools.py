import os

import pytest


def skip_or_fail(reason):
    """Skip a test whose tool is missing, or fail it in CI, which must run every test."""
    (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(reason)
