"""Valid checkpoints of architectures that no recipe uses must not fail because of limits of the fake GPU."""

import json

import pytest

from serving.catalog.pin import current_pin
from testkit.checkpoints import architectures, formats, unusual_attention
from testkit.checkpoints.faults import SampleDeployment, processor_file_lost
from testkit.checkpoints.shards import size_of, write_checkpoint

pytestmark = pytest.mark.slow

OLDEST = min(current_pin().older_vllm)


@pytest.mark.parametrize("name", ["deepseek-v3", "gemma2", "gpt-oss", "mixtral", "qwen3-next"])
def test_as_transformers_would_save_it(check, tmp_path, name):
    assert check(write_checkpoint(tmp_path, *architectures.in_bf16(name)), "-tp", "2").findings == []


@pytest.mark.parametrize(("gpu", "vllm"), [("b200", None), ("h200", None), ("h200", OLDEST)])
def test_repacked_experts_are_counted(check, tmp_path, gpu, vllm):
    """FlashInfer pads them on a B200. On the older release, Triton's backend takes them out of the parameters."""
    config, tensors = architectures.exported("gpt-oss", formats.COMPRESSED_MXFP4)
    report = check(write_checkpoint(tmp_path, config, tensors), "--max-model-len", "4096", gpu=gpu, vllm=vllm)
    assert report.findings == []
    assert 1 <= report.weights_per_gpu / size_of(tensors) < 1.06


def test_work_buffers_are_reported_apart_from_weights(check, tmp_path):
    config, tensors = architectures.in_bf16("deepseek-v3.2")
    [stage] = check(write_checkpoint(tmp_path, config, tensors), gpu="b200").stages
    assert stage.work_buffers > 2**30
    assert stage.weights - stage.work_buffers == pytest.approx(size_of(tensors), rel=0.01)


@pytest.mark.parametrize("vllm", [None, OLDEST])
def test_the_workspace_of_a_backend_that_was_not_chosen_is_a_work_buffer(check, tmp_path, vllm):
    config, tensors = architectures.in_bf16("deepseek-v2")
    [stage] = check(write_checkpoint(tmp_path, config, tensors), gpu="b200", vllm=vllm).stages
    assert "CUTLASS_MLA" not in stage.backends["attention"]
    assert stage.weights - stage.work_buffers == pytest.approx(size_of(tensors), rel=0.01)


def deepseek_v4_layer(experts):
    """Under DeepSeek's own names. Its FP4 experts are packed into int8."""
    sizes = {"attn.q_norm": 1024, "attn.kv_norm": 512, "attn_norm": 4096, "ffn_norm": 4096}
    layer = {f"{name}.weight": ("BF16", (size,)) for name, size in sizes.items()}
    layer |= {"attn.attn_sink": ("F32", (64,)), "ffn.gate.weight": ("BF16", (experts, 4096))}
    layer["ffn.gate.tid2eid"] = ("I64", (129280, 6))
    for part, shape in {"fn": (24, 16384), "base": (24,), "scale": (3,)}.items():
        layer |= {f"hc_{side}_{part}": ("F32", shape) for side in ("attn", "ffn")}

    def add(name, dtype, shape, scales):
        layer.update({f"{name}.weight": (dtype, shape), f"{name}.scale": ("F8_E8M0", scales)})

    attention = {"wq_a": (8, 32), "wq_b": (256, 8), "wkv": (4, 32), "wo_a": (64, 32), "wo_b": (32, 64)}
    for name, blocks in attention.items():
        add(f"attn.{name}", "F8_E4M3", (128 * blocks[0], 128 * blocks[1]), blocks)
    for name, (rows, columns) in {"w1": (2048, 4096), "w2": (4096, 2048), "w3": (2048, 4096)}.items():
        add(f"ffn.shared_experts.{name}", "F8_E4M3", (rows, columns), (rows // 128, columns // 128))
        for number in range(experts):
            add(f"ffn.experts.{number}.{name}", "I8", (rows, columns // 2), (rows, columns // 32))
    return {f"layers.0.{name}": entry for name, entry in layer.items()}


@pytest.mark.parametrize("vllm", [None, OLDEST])
def test_padded_sinks_and_signed_bytes_are_no_fault(check, tmp_path, vllm):
    config = unusual_attention.deepseek_v4_flash()
    tensors = dict.fromkeys(("embed.weight", "head.weight"), ("BF16", (129280, 4096))) | deepseek_v4_layer(16)
    tensors |= {f"hc_head_{part}": ("F32", s) for part, s in {"fn": (4, 16384), "base": (4,), "scale": (1,)}.items()}
    folder = write_checkpoint(tmp_path, config, tensors | {"norm.weight": ("BF16", (4096,))})
    assert check(folder, "-tp", "2", "--kv-cache-dtype", "fp8", "--max-model-len", "8192", vllm=vllm).findings == []


def test_mla_without_rope_is_within_the_cache_kernels_limits(check, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(unusual_attention.glm_flash()))
    flags = ["--load-format", "dummy", "--max-model-len", "8192", "--max-num-seqs", "8", "--kv-cache-dtype", "fp8"]
    assert check(tmp_path, *flags, gpu="rtx5090", options={"remedy_seconds": 0}).findings == []


def test_too_many_heads_with_sinks_get_a_second_gpu(check, tmp_path):
    sample = SampleDeployment.of("gpt-oss", flags="--load-format dummy --max-model-len 4096")
    sample.config["num_attention_heads"] = 128
    [finding] = check(tmp_path, *sample.write(tmp_path, with_preprocessors=False)).findings
    assert finding.kind == "kernel" and "--tensor-parallel-size 2" in finding.command


def test_gemma_video_exceeds_max_num_batched_tokens(check, tmp_path):
    folder = write_checkpoint(tmp_path, *architectures.in_bf16("gemma4"))
    [finding] = check(folder, "--max-model-len", "8192", "--max-num-batched-tokens", "2048").findings
    assert "2,496 tokens" in finding.message and finding.command.endswith("--max-num-batched-tokens 2560")


@pytest.mark.parametrize("vllm", [None, OLDEST])
def test_gemma_needs_its_processor_although_its_config_sizes_the_media(check, tmp_path, vllm):
    sample = SampleDeployment.of("gemma4", flags="--max-model-len 8192")
    assert processor_file_lost(sample)
    [finding] = check(tmp_path, *sample.write(tmp_path), vllm=vllm).findings
    assert (finding.kind, finding.severity) == ("processor", "fault")


@pytest.mark.parametrize(
    "repository", ["openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"]
)
def test_on_the_hub(check, repository):
    assert check(repository).verdict == "pass"
