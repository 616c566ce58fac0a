"""Exports each format with its real tool, on the CPU. Needs the exporters' interpreter."""

import copy
import re
from functools import partial
from types import MethodType, SimpleNamespace

import modelopt.torch.quantization as mtq
import torch
import transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.utils import load_context
from modelopt.torch.export import export_hf_checkpoint
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Quantize

IDS = torch.randint(1000, (2, 48), generator=torch.Generator().manual_seed(0))


def _class_of(source):
    return getattr(transformers, transformers.AutoConfig.from_pretrained(source).architectures[0])


def _loaded(source):
    model = _class_of(source).from_pretrained(source, dtype=torch.bfloat16)
    if hasattr(model, "thinker"):
        model.forward = MethodType(lambda self, *inputs, **options: self.thinker(*inputs, **options), model)
    return model


def modelopt(preset, source, layers, target):
    model, settings = _loaded(source), copy.deepcopy(preset)
    kept = {name.rpartition(".")[0] for name, _ in model.named_parameters() if not re.search(layers, name)}
    leaves = [name for name, module in model.named_modules() if name in kept and _is_layer(module)]
    settings["quant_cfg"] += [{"quantizer_name": f"{name}.*", "enable": False} for name in leaves]
    mtq.quantize(model, settings, lambda model: model(input_ids=IDS, use_cache=False))
    export_hf_checkpoint(model, export_dir=target)


def _is_layer(module):
    return hasattr(module, "weight") or isinstance(getattr(module, "down_proj", None), torch.Tensor)


def llm_compressor(scheme, source, layers, target):
    with load_context(_class_of(source)):
        model = _loaded(source)
    recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=[f"re:(?!.*({layers}))"])
    samples = torch.utils.data.DataLoader([{"input_ids": ids} for ids in IDS]) if scheme == "NVFP4" else None
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    oneshot(
        model=model, processor=tokenizer, recipe=recipe, dataset=samples, pipeline="basic" if samples else "datafree"
    )
    model.save_pretrained(target)
    tokenizer.save_pretrained(target)


def block_fp8(source, layers, target):
    """Transformers quantizes a whole model only on a GPU, so its converter is called on the stored tensors."""
    settings, tensors = transformers.FineGrainedFP8Config(), load_file(source / "model.safetensors")
    chosen = {name: tensor for name, tensor in tensors.items() if re.search(layers, name)}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert(chosen)
    config = transformers.AutoConfig.from_pretrained(source)
    config.quantization_config = settings
    config.save_pretrained(target)
    save_file(tensors, target / "model.safetensors")


TOOLS = {
    "block_fp8": block_fp8,
    "modelopt_nvfp4": partial(modelopt, mtq.NVFP4_DEFAULT_CFG),
    "modelopt_fp8": partial(modelopt, mtq.FP8_DEFAULT_CFG),
    "modelopt_block_fp8": partial(modelopt, mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG),
    "compressed_int4": partial(llm_compressor, "W4A16"),
    "compressed_nvfp4": partial(llm_compressor, "NVFP4"),
    "compressed_fp8": partial(llm_compressor, "FP8_DYNAMIC"),
    "compressed_block_fp8": partial(llm_compressor, "FP8_BLOCK"),
}
