"""Faults of each known kind, to inject into a valid deployment.

Each function modifies a `SampleDeployment`, and returns a regular expression that the first finding must match. It
returns a false value if the fault does not apply to that deployment.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from testkit.checkpoints import architectures
from testkit.checkpoints.preprocessors import write_preprocessors, write_tokenizer
from testkit.checkpoints.shards import write_checkpoint, write_shard

INDEX = "model.safetensors.index.json"
_SCALE = r"\.(weight_scale|weight_scale_inv|scales)$"
_PACKED = r"\.(weight|weight_packed|qweight)$"


@dataclass
class SampleDeployment:
    """A checkpoint and its flags.

    `unquantized` holds the tensors before quantization, and `store` returns the tensors of one quantized layer.
    `after_write` is called on the folder once it is written.
    """

    config: dict
    tensors: dict
    unquantized: dict
    store: Callable[[int, int], dict] | None = None
    flags: list[str] = field(default_factory=list)
    gpu: str = "h200"
    after_write: Callable[[Path], object] = lambda _: None

    @classmethod
    def of(cls, architecture, storage=None, gpu="h200", flags="", kept=None):
        config, tensors = _, unquantized = architectures.in_bf16(architecture)
        if storage:
            config, tensors = architectures.exported(architecture, storage, kept)
        return cls(config, tensors, unquantized, storage and storage.tensors, flags.split(), gpu)

    @property
    def text(self):
        return self.config.get("text_config", self.config)

    @property
    def ignored(self):
        settings = self.config.get("quantization_config", {})
        return settings.get("ignore", settings.get("modules_to_not_convert", []))

    def last(self, pattern):
        """Returns the language model's last tensor name that matches."""
        names = (name for name in reversed(self.tensors) if not re.search(r"vis(ion|ual)|projector", name))
        return next((name for name in names if re.search(pattern, name)), None)

    def last_quantized(self, pattern):
        scale = self.last(pattern + _SCALE)
        return scale and scale.rpartition(".")[0]

    def drop(self, part):
        self.tensors = {name: entry for name, entry in self.tensors.items() if not name.startswith(part)}

    def rename(self, change):
        self.tensors = {change(name): entry for name, entry in self.tensors.items()}

    def write(self, folder, *, with_preprocessors=True):
        """Writes the checkpoint and returns the flags."""
        write_checkpoint(folder, self.config, self.tensors)
        if with_preprocessors:
            write_preprocessors(folder, self.config)
        self.after_write(folder)
        return [flag.replace("FOLDER", str(folder)) for flag in self.flags]


# Each fault, and the kind of finding that it must give.
FAULTS = {}


def _fault(kind):
    return lambda inject: FAULTS.setdefault(inject, kind) and inject


@_fault("prefix")
def repeated_prefix(sample):
    word = "language_model." if sample.last(r"language_model\.") else "model."
    sample.rename(lambda name: name.replace(word, word * 3, 1))
    return sample.last(re.escape(word * 3)) and "repeated prefix"


@_fault("prefix")
def prefix_of_a_compiled_model(sample):
    sample.rename(lambda name: f"_orig_mod.{name}")
    return "_orig_mod"


def _remove_ignore_entries(sample, pattern):
    entries = [entry for entry in sample.ignored if re.search(pattern, entry)]
    sample.ignored[:] = [entry for entry in sample.ignored if entry not in entries]
    return entries


def _method(sample):
    return sample.config.get("quantization_config", {}).get("quant_method")


@_fault("ignore-list")
def head_not_ignored(sample):
    # Only ModelOpt quantizes the LM head by default, and Qwen3-Next builds its head without a quantization config.
    is_built_quantized = _method(sample) == "modelopt" and sample.config["model_type"] != "qwen3_next"
    return is_built_quantized and sample.last("lm_head") and _remove_ignore_entries(sample, "lm_head") and "lm_head"


@_fault("ignore-list")
def vision_tower_not_ignored(sample):
    # vLLM builds Qwen's vision towers with the model's quantization. For AWQ and GPTQ it detects that from the headers.
    listed = _method(sample) in ("fp8", "compressed-tensors", "modelopt")
    return listed and _remove_ignore_entries(sample, r"visual\.") and "visual"


def _store_unquantized(sample, part):
    if _method(sample) in ("gptq", "mxfp4") or not part:
        return None
    sample.drop(f"{part}.")
    sample.tensors |= {name: entry for name, entry in sample.unquantized.items() if name.startswith(f"{part}.")}
    return part


@_fault("ignore-list")
def attention_not_ignored(sample):
    layer = sample.last_quantized(r"self_attn\.o_proj")
    return _store_unquantized(sample, layer and layer.rpartition(".")[0])


@_fault("ignore-list")
def experts_not_ignored(sample):
    layer = sample.last_quantized(r"\.experts\.\d+\.\w+")
    return _store_unquantized(sample, layer and layer.rsplit(".", 2)[0])


@_fault("ignore-list")
def draft_not_ignored(sample):
    if _method(sample) in (None, "gptq") or not sample.config["model_type"].startswith("qwen3_5"):
        return None
    sample.config, sample.tensors = architectures.with_draft(sample.config, sample.tensors)
    sample.text["mtp_num_hidden_layers"] = 1
    sample.flags += ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 2}']
    return "the draft"


@_fault("ignore-list")
def quantized_layer_ignored(sample):
    if _method(sample) == "gptq" or not (layer := sample.last_quantized(r"\.(o|down)_proj(?<!\d\.down_proj)")):
        return None
    sample.ignored.append(layer)
    return layer


@_fault("ignore-list")
def quantized_router(sample):
    name = sample.last(r"\.(gate|router|router\.proj)\.weight$")
    # vLLM builds Qwen3-MoE's router with the model's quantization, so there a quantized one is no fault.
    is_built_unquantized = sample.config["model_type"] not in ("qwen3_moe", "qwen3_vl_moe")
    if not (name and sample.store and is_built_unquantized) or _method(sample) == "mxfp4":
        return None
    layer = name.removesuffix(".weight")
    _remove_ignore_entries(sample, re.escape(layer) + "$")
    stored = sample.store(*sample.tensors.pop(name)[1])
    sample.tensors |= {f"{layer}.{part}": entry for part, entry in stored.items()}
    return "the router"


@_fault("index")
def scale_in_no_shard(sample):
    def add_to_index(folder):
        index = json.loads((folder / INDEX).read_text())
        index["weight_map"][name] = min(index["weight_map"].values())
        (folder / INDEX).write_text(json.dumps(index))

    if name := sample.last(_SCALE):
        del sample.tensors[name]
        sample.after_write = add_to_index
    return name


@_fault("not-loaded")
def missing_expert(sample):
    if name := sample.last(r"\.experts\.3\."):
        sample.drop(expert := name[: name.index(".experts.3.")] + ".experts.3.")
    return name and expert


@_fault("not-loaded")
def missing_projection(sample):
    if name := sample.last(r"self_attn\.o_proj" + _PACKED):
        sample.drop(name.rpartition(".")[0])
    return name and "o_proj"


@_fault("shape")
def tensor_of_another_size(sample):
    if name := sample.last(r"\.(o|out)_proj" + _PACKED):
        dtype, (rows, columns) = sample.tensors[name]
        sample.tensors[name] = (dtype, (rows, columns // 2))
    return name


@_fault("shape")
def stacked_experts_transposed(sample):
    stacked = {name: entry for name, entry in sample.tensors.items() if re.search(r"\.experts\.\w+_proj$", name)}
    sample.tensors |= {name: (dtype, (count, b, a)) for name, (dtype, (count, a, b)) in stacked.items()}
    # If the two sizes are equal, the header cannot show a transposition.
    return stacked and all(a != b for _, (_, a, b) in stacked.values()) and "transposed"


@_fault("config")
def quantization_config_lost(sample):
    return sample.config.pop("quantization_config", None) and "no quantization_config"


@_fault("config")
def stale_vocab_size(sample):
    sample.text["vocab_size"] -= 128
    return "vocab_size"


@_fault("shard")
def truncated_shard(sample):
    def truncate_shard(folder):
        with min(folder.glob("*.safetensors")).open("r+b") as shard:
            shard.truncate(shard.seek(0, 2) - 1000)

    sample.after_write = truncate_shard
    return "truncated"


@_fault("width")
def heads_that_do_not_split(sample):
    sample.flags += ["--tensor-parallel-size", "7" if sample.text["num_attention_heads"] % 7 else "3"]
    return "attention heads"


@_fault("context")
def context_beyond_the_cache(sample):
    sample.flags += ["--kv-cache-memory-bytes", "128M"]
    is_all_attention = not {"layer_types", "hybrid_override_pattern", "mamba_d_ssm"} & sample.text.keys()
    return is_all_attention and sample.text["max_position_embeddings"] >= 32768 and "The context does not fit"


@_fault("memory")
def more_sequences_than_mamba_states(sample):
    sample.flags += ["--kv-cache-memory-bytes", "256M", "--max-model-len", "1024", "--max-num-seqs", "1024"]
    return sample.config["model_type"] in ("nemotron_h", "qwen3_next", "falcon_h1") and "Mamba cache blocks"


@_fault("backend")
def backend_of_another_gpu(sample):
    sample.flags += ["--moe-backend", "flashinfer_trtllm"]
    # GPTQ and AWQ have one way to run experts, and do not read the flag.
    chooses = _method(sample) not in ("awq", "gptq") and sample.last(r"\.experts\.")
    return sample.gpu != "b200" and chooses and "(?i)trtllm"


@_fault("flag")
def misspelt_flag(sample):
    sample.flags += ["--max-model-length", "2048"]
    return "--max-model-length"


@_fault("media")
def media_item_beyond_the_batch(sample):
    sample.flags += ["--disable-chunked-mm-input", "--max-num-batched-tokens", "128", "--max-num-seqs", "8"]
    return "vision_config" in sample.config and "cannot be split"


@_fault("kernel")
def latent_width_without_a_kernel(sample):
    if sample.text.get("kv_lora_rank") != 512 or "index_topk" in sample.text:
        return None
    sample.text["kv_lora_rank"] = 128
    sample.flags += ["--load-format", "dummy"]
    return "head_dim"


def write_adapter(folder, layer, shape, rank):
    folder.mkdir()
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": [layer.rpartition(".")[2]]}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"bias": "none"}))
    matrices = {"A": (rank, shape[1]), "B": (shape[0], rank)}
    tensors = {f"base_model.model.{layer}.lora_{side}.weight": ("BF16", size) for side, size in matrices.items()}
    write_shard(folder / "adapter_model.safetensors", tensors)


def with_adapter(sample, rank=16, target="o_proj"):
    """Adds a LoRA adapter. Returns False unless the model is a plain decoder, all of which support LoRA."""
    if sample.config["model_type"] not in ("llama", "mistral", "qwen2", "qwen3", "gemma2", "phi3", "granite", "glm4"):
        return False
    shape = sample.unquantized["model.layers.0.self_attn.o_proj.weight"][1]
    sample.after_write = lambda folder: write_adapter(
        folder / "lora", f"model.layers.0.self_attn.{target}", shape, rank
    )
    sample.flags += ["--enable-lora", "--lora-modules", "tuned=FOLDER/lora"]
    return True


@_fault("adapter")
def adapter_rank_over_the_limit(sample):
    return with_adapter(sample, rank=64) and "rank 64"


@_fault("adapter")
def adapter_for_another_model(sample):
    return with_adapter(sample, target="query_key_value") and "query_key_value"


@_fault("tokenizer")
def tokenizer_file_lost(sample):
    sample.after_write = lambda folder: (folder / "tokenizer.json").unlink()
    return "tokenizer"


@_fault("tokenizer")
def tokenizer_of_another_model(sample):
    sample.after_write = lambda folder: write_tokenizer(folder, sample.text["vocab_size"] + 20_000)
    return "vision_config" not in sample.config and "another model's"


@_fault("template")
def template_that_does_not_compile(sample):
    sample.after_write = lambda folder: (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m }}")
    # gpt-oss's prompts are built in code, and so are DeepSeek V3.2's.
    return sample.config["model_type"] not in ("gpt_oss", "deepseek_v32") and "does not compile"


@_fault("processor")
def processor_file_lost(sample):
    sample.after_write = lambda folder: (folder / "preprocessor_config.json").unlink()
    return "vision_config" in sample.config and "processor"
