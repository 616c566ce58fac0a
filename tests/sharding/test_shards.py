"""The shards that vLLM's ranks load add up to the checkpoint."""

import re

import pytest

from serving.catalog.pin import current_pin
from tests.sharding.cases import Case, shipped, unshipped
from tests.sharding.runner import ShardChecker

NEWEST = current_pin().vllm
QUICK = Case("llama-4", "rtx5090", 4, NEWEST)
# Its compiled kernels decide the layout, so its weights are read before they are repacked.
READ_AS_LOADED = {"HUMMING"}
INJECTED_BUGS = {
    Case("llama-4", "rtx5090", 4, NEWEST, without_patch="shard-fused-gate-up-scales"): r"experts\.\d\.(gate|up)_proj",
    Case("llama-4-int4", "rtx5090", 4, NEWEST, bug="kv_heads_of_the_first_rank"): r"qkv_proj\S* on rank [123]",
    Case("gemma-4", "rtx5090", 2, NEWEST, bug="down_scales_of_the_next_rank"): r"experts\.\d\.down_proj",
    Case("gemma-4", "rtx5090", 8, NEWEST, bug="blocks_cut_between_ranks"): r"experts\.\d",
    Case("nemotron-3", "rtx5090", 1, NEWEST, bug="smallest_input_scale"): "its input scale",
}


def parametrize_cases(cases):
    marked = [pytest.param(case, id=str(case), marks=[] if case == QUICK else pytest.mark.slow) for case in cases]
    return pytest.mark.parametrize("case", marked)


@pytest.fixture(scope="module")
def check(request, tmp_path_factory):
    selected = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]
    return ShardChecker(selected, tmp_path_factory.mktemp("sharding"))


@parametrize_cases([*shipped(), *unshipped()])
def test_the_shards_add_up_to_the_checkpoint(check, case):
    outcome = check(case)
    print(f"{case}: {outcome.seconds:.1f} s of CPU, {outcome.backends}", *outcome.errors[:10], sep="\n")
    assert outcome.errors == []
    assert set(outcome.backends.get("as loaded", ())) <= READ_AS_LOADED


@parametrize_cases(INJECTED_BUGS)
def test_an_injected_bug_is_reported_at_its_layer(check, case):
    errors = check(case).errors
    assert errors
    assert [error for error in errors if not re.search(INJECTED_BUGS[case], error)] == []
