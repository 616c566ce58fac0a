"""Dry loads of small checkpoints, valid and broken, in the real engine."""

import json
import shlex

import pytest

from serving.catalog.pin import current_pin
from testkit.checkpoints import architectures, configs, formats
from testkit.checkpoints.formats import MODELOPT_NVFP4
from testkit.checkpoints.shards import size_of, write_checkpoint
from testkit.checkpoints.tiny_qwen import quantized_qwen3_moe, qwen3_moe

FORMATS = {name: value for name, value in vars(formats).items() if isinstance(value, formats.Format)}
HEAD = "lm_head.weight"


def without(tensors, *parts):
    return {name: entry for name, entry in tensors.items() if not all(part in name for part in parts)}


def fault(report):
    assert report.verdict == "fail", report.findings
    return report.findings[0]


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_passes(check, tmp_path, name):
    config, tensors = quantized_qwen3_moe(FORMATS[name], max_position_embeddings=256)
    report = check(write_checkpoint(tmp_path, config, tensors))
    assert report.findings == []
    assert report.weights_per_gpu == pytest.approx(size_of(tensors), rel=0.1)
    assert "unquantized" in report.stages[0].backends["linear"] and len(report.stages[0].backends["linear"]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["b200", "rtx5090"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_passes_on_blackwell(check, tmp_path, name, gpu):
    report = check(write_checkpoint(tmp_path, *quantized_qwen3_moe(FORMATS[name])), "-tp", "2", gpu=gpu)
    assert report.findings == []


@pytest.mark.parametrize("layout", ["-tp 2 -pp 2 -ep", "-dp 2 -ep"])
def test_parallel_layouts_share_the_weights(check, tmp_path, layout):
    config, tensors = qwen3_moe(max_position_embeddings=256)
    report = check(write_checkpoint(tmp_path, config, tensors), *layout.split())
    assert report.findings == []
    experts = size_of(tensors) - size_of(without(tensors, ".experts."))
    expected = size_of(tensors) / 4 if "-tp" in layout else size_of(tensors) - experts / 2
    assert report.weights_per_gpu == pytest.approx(expected, rel=0.1)


def test_cache_capacity_follows_the_shapes(check, tmp_path):
    report = check(write_checkpoint(tmp_path, *qwen3_moe()), "--kv-cache-memory-bytes", str(2**30)).as_json()
    per_token = 4 * 2 * 2 * 128 * 2  # layers, keys and values, heads, head size, bytes
    assert report["kv_cache"]["tokens"] == 2**30 // per_token
    assert report["kv_cache"]["full_length_requests"] == 2**30 // per_token / 4096
    backends = {"experts": ["FLASHINFER_CUTEDSL"], "linear": ["unquantized"], "attention": ["FLASH_ATTN"]}
    assert report["backends"] == backends


def test_kv_cache_fills_the_gpu_unless_utilization_is_set(check, tmp_path):
    folder = write_checkpoint(tmp_path, *qwen3_moe())
    [whole], [half] = check(folder).stages, check(folder, "--gpu-memory-utilization", "0.5").stages
    assert whole.budget == pytest.approx(2 * half.budget)
    assert 0.98 * whole.budget < whole.kv_bytes < whole.budget - 2**30
    # vLLM's margin of 1 GiB applies to the whole GPU, so it costs nothing if the utilization leaves that much free.
    assert half.budget - 2**30 < half.kv_bytes < half.budget


def test_ignore_list_that_misses(check, tmp_path):
    config, tensors = quantized_qwen3_moe(MODELOPT_NVFP4)
    config["quantization_config"]["ignore"][0] = "model.lm_head*"
    finding = fault(check(write_checkpoint(tmp_path, config, tensors)))
    assert (finding.kind, finding.tensor, finding.pattern) == ("ignore-list", HEAD, "model.lm_head*")
    assert 'quantization_config.ignore, add "lm_head"' in finding.remedy


def test_ignore_list_that_covers_a_quantized_layer(check, tmp_path):
    config, tensors = quantized_qwen3_moe(formats.MODELOPT_FP8)
    config["quantization_config"]["ignore"].append("*.2.self_attn.o_proj")
    finding = fault(check(write_checkpoint(tmp_path, config, tensors)))
    assert (finding.kind, finding.pattern) == ("ignore-list", "*.2.self_attn.o_proj")
    assert finding.tensor.startswith("model.layers.2.self_attn.o_proj.")


@pytest.mark.parametrize(
    ("entry", "kind"),
    [(("BF16", (512, 512)), "shape"), (("BF16", (512, 2048)), "shape"), (("F8_E4M3", (512, 1024)), "dtype")],
    ids=["too small", "too large, which vLLM would cut", "FP8, which vLLM would convert"],
)
def test_tensor_that_does_not_match(check, tmp_path, entry, kind):
    config, tensors = qwen3_moe()
    name = "model.layers.3.self_attn.o_proj.weight"
    finding = fault(check(write_checkpoint(tmp_path, config, tensors | {name: entry})))
    assert (finding.kind, finding.tensor) == (kind, name)
    assert str(list(entry[1])) in finding.message and "[512, 1024]" in finding.message


@pytest.mark.parametrize(
    ("missing", "flags", "message"),
    [
        (["layers.2.mlp.experts.3."], "-tp 4 -ep", "model.layers.2.mlp.experts.3."),
        (["layers.3.mlp.experts.7."], "", "lacks expert 7"),
        (["experts", "input_scale"], "", "input_scale is never loaded"),
        (["layers.1.self_attn.k_proj"], "", "partly loaded"),
    ],
    ids=["an expert on a middle rank", "the last expert", "input scales", "one part of a fused layer"],
)
def test_parameters_that_vllm_would_leave_unloaded(check, tmp_path, missing, flags, message):
    config, tensors = quantized_qwen3_moe(formats.MODELOPT_FP8)
    report = check(write_checkpoint(tmp_path, config, without(tensors, *missing)), *flags.split())
    assert report.verdict == "fail"
    assert any(finding.kind == "not-loaded" and message in finding.message for finding in report.findings)


def test_tensor_with_no_matching_parameter(check, tmp_path):
    config, tensors = qwen3_moe()
    finding = fault(check(write_checkpoint(tmp_path, config, tensors | {"model.adapter.weight": ("BF16", (4,))})))
    assert (finding.kind, finding.tensor) == ("unused-tensor", "model.adapter.weight")


@pytest.mark.slow
@pytest.mark.parametrize("vllm", current_pin().vllm_versions())
@pytest.mark.parametrize(
    "extra",
    [
        # Llama 4's loader defers these two until it has read all others.
        "language_model.model.layers.0.feed_forward.experts.0.activation_fn.scales",
        "multi_modal_projector.adapter.weight",
        "audio_model.weight",
        "language_model.model.layers.9.feed_forward.experts.down_proj",
    ],
)
def test_tensor_on_which_a_loader_crashes(check, tmp_path, extra, vllm):
    config, tensors = architectures.in_bf16("llama4")
    folder = write_checkpoint(tmp_path, config, tensors | {extra: ("BF16", (8,))})
    finding = fault(check(folder, "--max-model-len", "8192", vllm=vllm))
    assert (finding.kind, finding.tensor) == ("unused-tensor", extra)
    assert extra in finding.message and "leave the tensor out" in finding.remedy


def test_width_that_does_not_split_gets_a_working_command(check, tmp_path):
    folder = write_checkpoint(tmp_path, *quantized_qwen3_moe(formats.BLOCK_FP8, num_attention_heads=6))
    finding = fault(check(folder, "--tensor-parallel-size", "4"))
    assert finding.kind == "width"
    assert shlex.split(finding.command) == ["vllm", "serve", str(folder), "--tensor-parallel-size", "2"]


def test_backend_that_the_gpu_lacks(check, tmp_path):
    folder = write_checkpoint(tmp_path, *quantized_qwen3_moe(MODELOPT_NVFP4))
    finding = fault(check(folder, "--moe-backend", "flashinfer_trtllm"))
    assert finding.kind == "backend" and finding.command.endswith("--moe-backend auto")


def test_context_that_does_not_fit_gets_a_length(check, tmp_path):
    folder = write_checkpoint(tmp_path, *qwen3_moe(max_position_embeddings=65536))
    finding = fault(check(folder, "--kv-cache-memory-bytes", str(2**26)))
    assert finding.kind == "context"
    assert 14000 < int(finding.command.split("--max-model-len ")[1]) < 2**26 // 4096


def test_weights_that_do_not_fit_get_more_gpus(check, tmp_path):
    report = check(write_checkpoint(tmp_path, *qwen3_moe(moe_intermediate_size=2**17, num_experts=128)))
    assert fault(report).kind == "memory" and fault(report).command.endswith("--tensor-parallel-size 2")
    assert report.as_json()["weights_gib_per_gpu"] == pytest.approx(192, abs=0.1)


def test_unknown_and_removed_settings(check, tmp_path):
    recipe = tmp_path / "mine.yaml"
    settings = {"env": {"VLLM_LOGING_LEVEL": "INFO", "VLLM_ATTENTION_BACKEND": "FLASHINFER"}, "gpus": {"h200": {}}}
    recipe.write_text(json.dumps({"checkpoint": str(write_checkpoint(tmp_path / "model", *qwen3_moe())), **settings}))
    report = check(recipe, "--max-modle-len", "5", "--swap-space", "4")
    assert [(finding.severity, finding.remedy) for finding in report.findings] == [
        ("fault", "Did you mean --max-model-len?"),
        ("fault", "It was removed. Leave it out."),
        ("warning", "It was removed. Use --attention-backend."),
        ("warning", "Did you mean VLLM_LOGGING_LEVEL?"),
    ]


@pytest.mark.parametrize("flag", ["--tool-call-parser", "--reasoning-parser"])
def test_unknown_parser(check, tmp_path, flag):
    finding = fault(
        check(
            write_checkpoint(tmp_path, *qwen3_moe()),
            "--enable-auto-tool-choice",
            "--tool-call-parser",
            "hermes",
            flag,
            "nonesuch",
        )
    )
    assert finding.kind == "flag" and "nonesuch" in finding.message


def test_unsimulated_feature_is_unknown(check, tmp_path):
    flags = ("-dp", "2", "-ep", "--all2all-backend", "deepep_low_latency")
    report = check(write_checkpoint(tmp_path, *qwen3_moe()), *flags)
    assert report.verdict == "unknown" and "is not simulated" in report.findings[0].message


def test_checkpoints_code_runs_only_when_trusted(check, tmp_path):
    config, tensors = qwen3_moe(model_type="mine", auto_map={"AutoConfig": "mine.MineConfig"})
    folder, trace = write_checkpoint(tmp_path / "model", config, tensors), tmp_path / "ran"
    (folder / "mine.py").write_text(
        f"from transformers import Qwen3MoeConfig\nopen({str(trace)!r}, 'w').close()\n"
        "class MineConfig(Qwen3MoeConfig):\n    model_type = 'mine'\n"
    )
    untrusted = check(folder)
    assert untrusted.verdict != "pass" and "--trust-remote-code" in untrusted.findings[0].remedy
    assert not trace.exists()
    assert check(folder, "--trust-remote-code").findings == []
    assert trace.exists()


@pytest.mark.slow
def test_missing_library_changes_the_backend(check, tmp_path):
    folder = write_checkpoint(tmp_path, *quantized_qwen3_moe(formats.MODELOPT_FP8))
    assert check(folder).stages[0].backends["experts"] == ["FLASHINFER_CUTLASS"]
    assert check(folder, without=["flashinfer"]).stages[0].backends["experts"] == ["TRITON"]


@pytest.mark.slow
def test_the_hopper_kernels_load_into_as_much_memory_as_stock_ones(check, tmp_path):
    folder = write_checkpoint(tmp_path, *quantized_qwen3_moe(MODELOPT_NVFP4))
    (folder / "off.yaml").write_text("checkpoint: .\nenv: {VLLM_NVFP4_PLUGINS: 0}\ngpus: {h200: {count: 1}}\n")
    ours, stock = check(folder), check(folder / "off.yaml")
    assert stock.stages[0].backends["experts"] == ["HUMMING"]
    assert ours.findings == []
    assert ours.stages[0].backends["experts"] == ["PLUGIN"]
    assert "HopperNvFp4LinearKernel" in ours.stages[0].backends["linear"]
    assert ours.weights_per_gpu == pytest.approx(stock.weights_per_gpu, rel=0.02)


@pytest.mark.slow
def test_pipeline_stage_that_starts_without_an_indexer(check, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(configs.glm(layers=8) | {"n_routed_experts": 8}))
    flags = ["--load-format", "dummy", "--max-model-len", "4096", "-pp", "2"]
    finding = fault(check(tmp_path, *flags, vllm=current_pin().omni_vllm))
    assert "model.layers.4." in finding.message and "VLLM_PP_LAYER_PARTITION" in finding.remedy
    assert check(tmp_path, *flags).findings == []
