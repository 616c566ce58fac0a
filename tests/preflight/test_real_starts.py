"""Compares the check with what vLLM logged in real starts on an H200. With -s it prints the comparison as a table."""

import json
import re
from pathlib import Path

import pytest

from serving.catalog.pin import current_pin
from testkit.checkpoints import random_models

pytestmark = pytest.mark.slow

STARTS = {
    start["name"]: start
    for start in map(json.loads, Path(__file__).with_name("h200_starts.jsonl").read_text().splitlines())
}


@pytest.fixture
def check_start(check, tmp_path):
    def run(start, *flags):
        if "files" in start:
            # The real start had a tokenizer and a processor.
            getattr(random_models, start["files"])(tmp_path)
        (tmp_path / "config.json").write_text(json.dumps(start["config"]))
        recipe = {"checkpoint": str(tmp_path), "env": start["env"], "gpus": {"h200": {}}}
        (tmp_path / "start.yaml").write_text(json.dumps(recipe))
        flags = ("--load-format", "dummy", *start["flags"].split(), *flags)
        return check(tmp_path / "start.yaml", *flags, vllm=start["vllm"], without=start["without"])

    return run


@pytest.mark.parametrize("name", STARTS)
def test_agrees_with_the_real_start(check_start, name):
    start = STARTS[name]
    report = check_start(start).as_json()
    # A recipe brings the chat template that some of these folders lack.
    assert [f for f in report["findings"] if (f["kind"], f["severity"]) != ("template", "warning")] == []
    backends, weights, tokens = report["backends"], report["weights_gib_per_gpu"], report["kv_cache"]["tokens"]
    reserve = report["reserve_gib_per_gpu"]
    real_reserve = weights + reserve + report["kv_cache"]["gib_per_gpu"] - start["weights_gib"] - start["kv_gib"]
    print(
        f"\n| {name} | {start['experts']}, {start['attention']} | {start['weights_gib']:.2f} | {weights:.2f} "
        f"({weights / start['weights_gib'] - 1:+.1%}) | {real_reserve:.2f} | {reserve:.2f} "
        f"| {start['kv_tokens']:,} | {tokens:,} ({tokens / start['kv_tokens'] - 1:+.1%}) |"
    )
    assert [", ".join(backends[role]) for role in ("experts", "attention")] == [start["experts"], start["attention"]]
    assert [kernel for kernel in backends["linear"] if kernel != "unquantized"] == start["linear"]
    assert weights == pytest.approx(start["weights_gib"], rel=0.02)
    assert tokens == pytest.approx(start["kv_tokens"], rel=0.1)


def test_too_few_mamba_states_fail_on_the_older_release(check_start):
    start = STARTS["nemotron-3-0.36.0"] | {"vllm": current_pin().omni_vllm}
    [fault] = check_start(start, "--kv-cache-memory-bytes", "2G").findings
    blocks = re.search(r"max_num_seqs \(1024\) exceeds available Mamba cache blocks \((\d+)\)", fault.message)
    assert 100 < int(fault.command.rpartition("--max-num-seqs ")[2]) <= int(blocks[1])
