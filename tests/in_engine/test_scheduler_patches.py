"""The scheduler with `skip-settled-blocks` against stock's, step for step."""

import pytest

from serving.environments.builder import engine_python
from tests.in_engine.case_runner import TEXT_PINS, run_cases


@pytest.mark.parametrize("vllm", TEXT_PINS)
def test_every_block_is_allocated_cached_and_freed_as_on_stock(vllm):
    stock, patched = (
        run_cases(engine_python(vllm=vllm, stock=stock), "tests.in_engine.scheduler_cases", "histories")["histories"]
        for stock in (True, False)
    )
    assert all(history["preemptions"] and history["tokens"] > 2000 for history in stock.values())
    assert patched == stock
