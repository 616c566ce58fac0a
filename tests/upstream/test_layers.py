"""Layers as vLLM builds them from a checkpoint's config."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.move]


def test_wildcards_that_exclude_q_k_and_v_exclude_the_fused_layer(observed):
    assert observed("modelopt_wildcards") == {"q, k and v": "torch.bfloat16", "another layer": "torch.uint8"}


def test_gemmas_rope_factor_divides_the_positions_of_full_attention(observed):
    differences = observed("gemma_rope")
    assert differences["divided positions"] < 0.01
    assert differences["same positions"] > 1
