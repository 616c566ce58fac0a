import os

import pytest


def skip_or_fail(reason):
    """Skip a test whose tool cannot be had. CI must run every test, so there it fails."""
    (pytest.fail if os.environ.get("REQUIRE_TOOLS") else pytest.skip)(reason)
