"""Each injected fault is reported with its root cause first. The `check` fixture verifies every printed remedy."""

import json
import re
from pathlib import Path

import pytest

from serving.preflight.terminal import render
from testkit.checkpoints import architectures, faults, formats
from testkit.checkpoints.faults import FAULTS, SampleDeployment
from testkit.checkpoints.shards import write_checkpoint
from testkit.checkpoints.tiny_qwen import quantized_qwen3_moe, qwen3_moe

DENSE, EXPERTS = ("small llama", formats.MODELOPT_NVFP4), ("small qwen3-moe", formats.COMPRESSED_FP8)
# The deployment for each fault that does not apply to the dense model.
DEPLOYMENTS = {
    **dict.fromkeys((faults.experts_not_ignored, faults.missing_expert, faults.backend_of_another_gpu), EXPERTS),
    **dict.fromkeys((faults.vision_tower_not_ignored, faults.draft_not_ignored), ("qwen3.5", formats.BLOCK_FP8)),
    **dict.fromkeys((faults.media_item_beyond_the_batch, faults.processor_file_lost), ("llava",)),
    faults.context_beyond_the_cache: ("llama",),
    faults.latent_width_without_a_kernel: ("deepseek-v2",),
    faults.more_sequences_than_mamba_states: ("falcon-h1",),
    faults.quantized_router: ("small mixtral", formats.COMPRESSED_FP8),
    faults.stacked_experts_transposed: ("qwen3-vl-moe",),
}
# No change to the settings, the names or the command fixes these.
NO_REMEDY = {
    faults.adapter_for_another_model,
    faults.latent_width_without_a_kernel,
    faults.missing_expert,
    faults.missing_projection,
    faults.quantization_config_lost,
    faults.quantized_router,
    faults.scale_in_no_shard,
    faults.stacked_experts_transposed,
    faults.template_that_does_not_compile,
    faults.tensor_of_another_size,
    faults.tokenizer_file_lost,
    faults.tokenizer_of_another_model,
    faults.truncated_shard,
}


@pytest.mark.slow
@pytest.mark.parametrize("inject", FAULTS, ids=lambda inject: inject.__name__)
def test_injected_fault(check, tmp_path, inject):
    sample = SampleDeployment.of(*DEPLOYMENTS.get(inject, DENSE))
    cause = inject(sample)
    # A large vocabulary takes seconds to load.
    with_preprocessors = FAULTS[inject] in ("media", "processor", "template", "tokenizer")
    report = check(tmp_path, *sample.write(tmp_path, with_preprocessors=with_preprocessors))
    first = report.findings[0]
    assert (report.verdict, first.kind) == ("fail", FAULTS[inject]), render(report)
    assert re.search(cause, first.message)
    assert bool(first.command or first.changes) == (inject not in NO_REMEDY), render(report)


@pytest.mark.slow
def test_stacked_experts_missing_from_the_ignore_list(check, tmp_path):
    config, tensors = formats.COMPRESSED_INT4.apply(*architectures.in_bf16("llama4"), r"shared_expert\.")
    config["quantization_config"]["ignore"] = ["re:.*(lm_head|self_attn|router|vision_model|multi_modal_projector)"]
    [finding] = check(write_checkpoint(tmp_path, config, tensors), "--max-model-len", "8192").findings
    assert "lacks the experts" in finding.message and len(finding.changes) == 1


@pytest.mark.slow
def test_unquantized_tensor_in_a_fused_quantized_layer(check, tmp_path):
    sample = SampleDeployment.of("small qwen3", formats.COMPRESSED_NVFP4)
    part = faults.attention_not_ignored(sample)
    [finding] = check(tmp_path, *sample.write(tmp_path), gpu="b200").findings
    assert finding.kind == "ignore-list" and part in finding.message and finding.changes


@pytest.mark.slow
def test_matching_lora_adapter_passes(check, tmp_path):
    sample = SampleDeployment.of(*DENSE)
    assert faults.with_adapter(sample)
    report = check(tmp_path, *sample.write(tmp_path))
    assert (report.findings, report.notes) == ([], [])


@pytest.mark.slow
def test_a_repeated_prefix_is_one_finding_and_the_checkpoint_is_not_touched(check, tmp_path):
    config, tensors = qwen3_moe(num_hidden_layers=1)
    folder = write_checkpoint(
        tmp_path, config, {name.replace("model.", "model." * 2): t for name, t in tensors.items()}
    )
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    [finding] = check(folder).as_json()["findings"]
    assert (finding["kind"], finding["changes"][0]["rename"]) == ("prefix", ("model.model.", "model."))
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before


@pytest.mark.slow
def test_one_remedy_fixes_faults_that_mask_each_other(check, tmp_path):
    config, tensors = quantized_qwen3_moe(formats.MODELOPT_FP8, max_position_embeddings=65536)
    config["quantization_config"]["ignore"][0] = "model.layers.1.self_attn.o_proj"
    progress = []
    folder = write_checkpoint(tmp_path, config, tensors)
    report = check(folder, "--kv-cache-memory-bytes", "64M", options={"progress": progress.append})
    [edit] = report.findings[0].changes
    assert (edit.add, edit.remove) == (("lm_head",), ("model.layers.1.self_attn.o_proj",))
    assert "--max-model-len" in report.findings[0].command
    assert sum(bool(re.match(r"Trying a remedy, with \d+ s of 900 s left: In config.json", s)) for s in progress) == 3


@pytest.mark.slow
def test_remedy_edits_the_ignore_list_in_hf_quant_config(check, tmp_path):
    config, tensors = quantized_qwen3_moe(formats.MODELOPT_NVFP4)
    routers = config.pop("quantization_config")["ignore"][1:]
    settings = {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": None, "exclude_modules": routers}
    own_file = write_checkpoint(tmp_path, config, tensors) / "hf_quant_config.json"
    own_file.write_text(json.dumps({"producer": {"name": "modelopt"}, "quantization": settings}))
    [edit] = check(tmp_path).findings[0].changes
    assert str(edit) == 'In hf_quant_config.json, in the list quantization.exclude_modules, add "lm_head"'


def test_untried_remedy_is_not_printed(check, tmp_path):
    folder = write_checkpoint(tmp_path, *qwen3_moe())
    [finding] = check(folder, "-tp", "3", options={"remedy_seconds": 0}).findings
    assert (finding.command, finding.changes) == (None, [])
    assert "--remedy-seconds" in finding.remedy


@pytest.mark.slow
def test_hanging_remedy_attempt_times_out(check, tmp_path):
    config, tensors = qwen3_moe(model_type="mine", auto_map={"AutoConfig": "mine.MineConfig"})
    folder, seen = write_checkpoint(tmp_path / "model", config, tensors), str(tmp_path / "seen")
    Path(folder, "mine.py").write_text(
        f"import os, time\nfrom transformers import Qwen3MoeConfig\nfirst = open({seen!r}, 'a+')\n"
        "print(os.getpid(), file=first, flush=True)\nfirst.seek(0)\n"
        "if int(first.readline()) != os.getpid():\n    time.sleep(3600)\n"
        "class MineConfig(Qwen3MoeConfig):\n    model_type = 'mine'\n"
    )
    [finding] = check(folder, "--trust-remote-code", "-tp", "3", options={"remedy_seconds": 1}).findings
    assert (finding.kind, finding.command) == ("width", None)
    assert finding.remedy.startswith("No remedy passed in the 1 s allowed")
