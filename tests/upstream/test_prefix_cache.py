"""Partial prefix hits on a Mamba hybrid."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.move]


def test_a_partial_hit_copies_only_blocks_that_an_earlier_step_filled(observed):
    result = observed("partial_hits")
    assert result["unfilled sources"] == []
    assert result["hits inside a block"] == {"first": False, "second": True, "third": True}
