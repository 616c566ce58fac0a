"""The engine benchmark, as far as it needs no GPU."""

import json
from dataclasses import replace

import pytest

from benchmarks.hopper import glm_rank, kernel_times, report
from benchmarks.hopper.engine_configs import MODELS, NAMES, EngineConfig, batches, engine_configs
from benchmarks.hopper.record import Record
from benchmarks.hopper.routing_stats import summary
from benchmarks.hopper.runner import BenchmarkRunner
from benchmarks.hopper.workloads import Workload
from serving.catalog.gpus import find_gpu
from testkit.checkpoints.random_models import write_chatml
from testkit.checkpoints.tiny_qwen import qwen3_moe
from tests.in_engine.case_runner import run_cases

CPU_FLAGS = ("--enforce-eager", "--dtype", "float32", "--max-model-len", "2304", "--block-size", "32")


def test_a_models_engines_start_together_where_they_fit(tmp_path):
    def sizes(chosen, gib):
        return [len(batch) for batch in batches(chosen, gib)]

    everyone = engine_configs(MODELS[:2], NAMES, tmp_path)
    assert sizes(everyone, 140) == [3, 4]
    assert sizes([each for each in everyone if each.name in ("patchbay", "stock")], 140) == [4]
    assert sizes(everyone, 79) == [2, 2, 2, 1]


def test_routing_stats_count_experts_in_whole_batches():
    alike, turning = [[0, 1]] * 260, [[token % 16, 16] for token in range(256)]
    assert summary(32, [alike, turning]) == {"experts": 32, "touched": {"8": 5.5, "32": 9.5, "256": 9.5}, "busiest": 16}


def test_the_report_takes_the_better_stock_in_each_workload_and_no_earlier_figure(tmp_path):
    earlier = [{"model": model, "workload": "old", "stock": 1, "patchbay": 9} for model in ("mine", "other")]
    (file := tmp_path / "engines.json").write_text(json.dumps(earlier))
    record = Record(file)
    for workload, rates in {"short": (100, 50, 200, 90), "long": (100, 400, 800, None)}.items():
        for name, rate in zip(("stock", "stock-fp8", "patchbay", "patchbay-mtp"), rates, strict=True):
            if rate:
                record.add("mine", workload, name, rate, ms={"first": 7, "step": 1800 / rate})
    record.add("mine", "unfinished", "stock", 5)
    rows = json.loads(file.read_text())
    assert [report.ratios(rows, model) for model in ("mine", "other")] == [[2, 2], [9]]
    text = report.engine_tables(rows)
    assert "| long | 100 | 400 | 800 | 8.00 | **2.00** |\n| unfinished | 5 |  |  |  |  |\n" in text
    assert "| Geometric mean |  |  |  | 4.00 | **2.00** |" in text
    assert "| short | 9.0 | 20.0 | 2.22 |" in text


@pytest.mark.slow
def test_every_format_gets_weights_of_the_same_size_and_the_same_router(stock_python):
    cases = [f"{model}_{format}" for model in ("qwen", "qwen36", "gemma") for format in ("nvfp4", "fp8")]
    seen = run_cases(stock_python, "tests.benchmarks.weight_cases", *cases)
    for case, each in seen.items():
        assert each["experts"] == ("torch.uint8" if "nvfp4" in case else "torch.float8_e4m3fn")
        assert each["not finite"] == []
        gains = {name: 0.1 if "o_proj" in name or "out_proj" in name else 1 for name in each["gains"]}
        assert each["gains"] == pytest.approx(gains, 0.03)
        assert each["final norm"] == ([-2, 0] if "qwen36" in case else [-1, 1]), "Qwen3.6's adds one to its weight"
        assert each["router"] == seen[case.replace("fp8", "nvfp4")]["router"]


@pytest.mark.slow
def test_the_runner_measures_a_real_engine_and_continues_without_a_broken_one(patched_python, tmp_path, monkeypatch):
    for name, value in find_gpu("cpu").env.items():
        monkeypatch.setenv(name, str(value))
    # On a CPU the profiler records every operation of every expert, and takes seconds to summarize each step.
    monkeypatch.setattr(kernel_times, "STEPS", 2)
    shape = {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 32, "num_hidden_layers": 3}
    config, _ = qwen3_moe(**shape, vocab_size=8192, num_experts=128, num_experts_per_tok=8)
    working = EngineConfig("small", "patchbay", write_chatml(tmp_path / "small", config), 0, 0.25, CPU_FLAGS)
    record = Record(tmp_path / "engines.json")
    loads = {"many": Workload(64, 8, 32, range(2000, 8192)), "long": Workload(2, 1000, 1, range(2000, 8192))}
    runner = BenchmarkRunner({"patchbay": patched_python, "stock": tmp_path / "python"}, record, tmp_path, 2, 900)
    (tmp_path / "python").symlink_to("/bin/false")
    replace(runner, workloads=loads, profiled=["patchbay"]).run_batch([replace(working, name="stock"), working])

    assert [failure.split(".")[0] for failure in runner.failures] == ["small-stock failed: it did not start"]
    many, long = record.rows
    assert "stock" not in many
    assert many["patchbay"] == max(many["rounds"]["patchbay"]) > 0
    assert 0 < many["ms"]["patchbay"]["step"] <= many["ms"]["patchbay"]["between"]
    assert list(long["ms"]["patchbay"]) == ["first"]
    spread = many["spread"]["patchbay"]
    # Uniform routing would touch 112, and the same experts for every token 8.
    assert 60 < spread["touched"]["32"] < 100
    assert 2.5 < spread["busiest"] < 10
    assert "in 0 launches" in (tmp_path / "small-patchbay.profile.txt").read_text()
    assert "of its 128 experts" in report.engine_tables(record.rows)


def test_a_glm_step_shows_its_measured_time_apart_from_the_estimated_all_reduces():
    table = glm_rank.table({"stock-sliced": {1: 10.0, 16: 20.0, 64: 30.0}})
    assert "| stock-sliced | 10.0 (11.0) | 20.0 (22.3) | 30.0 (34.7) |" in table
