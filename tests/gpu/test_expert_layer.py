"""Llama 4 Scout's whole expert layer, in NVFP4 on Marlin, against float32."""

import pytest

from serving.verify.sweep import Case, run_sweep

pytestmark = pytest.mark.gpu

SCOUT = Case("nvfp4", "marlin", router_weight="input", width=8192, hidden=5120, experts=16)
LIMIT = 0.02


def scout_error(python):
    (cell,) = run_sweep(python, [SCOUT])
    assert cell.kernel == "MarlinExperts", cell.detail
    print(f"{SCOUT}: relative error {cell.error:.4f}")
    return cell.error


def test_the_patched_layer_matches_float32(patched_python):
    assert scout_error(patched_python) < LIMIT


def test_the_stock_layer_does_not(stock_python):
    assert scout_error(stock_python) > 10 * LIMIT
