"""The counters by which hang detection tells a saturated engine from a hung one."""

from types import SimpleNamespace

import pytest

from serving.gateway.fleet.engine_metrics import fetch_progress

PAGE = b"""\
# TYPE vllm:generation_tokens_total counter
vllm:generation_tokens_total{engine="0",model_name="org/m"} 7.0
vllm:prompt_tokens_total{engine="0",model_name="org/m"} 11.0
vllm:kv_cache_usage_perc{engine="0",model_name="org/m"} 0.25
vllm:kv_cache_usage_perc{engine="1",model_name="org/m"} NaN
process_cpu_seconds_total 13.0
not a sample \xff
"""


async def progress(page):
    async def get(_path, _timeout):
        return SimpleNamespace(body=page)

    return await fetch_progress(SimpleNamespace(get=get), 1)


@pytest.mark.parametrize(("value", "is_progress"), [(b"7.0", True), (b"11.0", True), (b"0.25", True), (b"13.0", False)])
async def test_only_token_counts_and_kv_cache_usage_are_progress(value, is_progress):
    assert (await progress(PAGE.replace(value, b"1.0")) != await progress(PAGE)) == is_progress


@pytest.mark.parametrize("rest", [b"", b" many", b'{engine="0', b"{engine} 1", b"{,,} 1", b"\xff 1"])
async def test_a_malformed_sample_gives_no_counters(rest):
    assert await progress(b"vllm:prompt_tokens_total" + rest) == []
