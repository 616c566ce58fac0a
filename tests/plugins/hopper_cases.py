"""Runs in an engine, on the fake GPU. Each function reports what the Hopper plugin does, for a test to check."""

import contextlib
import itertools
import json
import logging
import os
import tempfile
from dataclasses import replace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction
from vllm import logger as vllm_logger
from vllm.forward_context import set_forward_context
from vllm.v1.worker.workspace import init_workspace_manager

from serving.in_engine.fake_gpu.cuda_platform import B200, H200, set_capability
from serving.in_engine.fake_gpu.layers import TINY_MOE, engine_config, expert_layer, modelopt, worker_context
from serving.in_engine.probes import absent
from serving.in_engine.probes.formats import FORMATS, config_for
from serving.plugins.hopper.jit import compiler
from serving.plugins.hopper.jit.compiler import compile_cubin
from serving.plugins.hopper.ops.activation import Activation
from serving.plugins.hopper.ops.linear import marlin_layout, nvfp4_gemm, nvfp4_gemv
from serving.plugins.hopper.ops.moe import gemm, gemv, weights
from serving.plugins.hopper.ops.moe.bf16 import Bf16Moe
from serving.plugins.hopper.ops.moe.router import RouterTopK
from serving.plugins.hopper.ops.moe.tiling import GemmConfig, Tiling
from serving.plugins.hopper.ops.speech import im2col
from serving.plugins.hopper.ops.speech.attention import PredictorAttention
from serving.plugins.hopper.ops.speech.sampling import CodeSampler
from serving.plugins.hopper.precision import FP8_PREFILL_ENV
from testkit.layers.random_layer import PackedLayer, RandomLayer, Shape, dequantize, random_projection, relative_error
from testkit.layers.reference_ops import softmax_topk
from testkit.layers.vllm_layers import (
    COMPRESSED,
    MODELOPT,
    WEIGHT_ONLY,
    vllm_experts,
    vllm_head,
    vllm_linear,
    vllm_routed_experts,
    weight_bytes,
)
from tests.plugins import attention_emulation, kernel_emulation, launch_cases, speech_cases, speech_emulation  # noqa: F401 - they register their emulations


def enable_plugin():
    os.environ["VLLM_PLUGINS"] = "patchbay_hopper"
    set_capability(H200)
    kernel_emulation.install()
    torch.manual_seed(0)


@contextlib.contextmanager
def plugin_log():
    """Collects the plugin's log lines, including those that it has already logged once."""
    lines = []
    vllm_logger._print_info_once.cache_clear()
    with mock.patch.object(
        logging.getLogger("vllm.patchbay"), "handle", lambda record: lines.append(record.getMessage())
    ):
        yield lines


def wrong_weights():
    count, rows, columns = 3, 24, 80
    values, scales, _ = random_projection(count, 2 * rows, columns)
    # Zero, subnormal and negative scales too; 127 and 255 are NaN.
    codes = (torch.arange(scales.numel()) * 17 // 16).to(torch.uint8).view(scales.shape)
    # The last expert leaves the upper part of their range unused.
    codes[-1] &= 0xA7
    projection = values, codes.masked_fill(codes & 127 == 127, 0).view(scales.dtype), torch.ones(count)
    with mock.patch.object(weights, "_MAX_WEIGHTS_PER_PASS", 2 * 2 * rows * columns):
        packed = weights.pack_projection(*projection, gated=True)
    wrong = []
    for expert in range(count):
        expected = torch.zeros(2, 64, 128, dtype=torch.float64)
        expected[:, :rows, :columns] = dequantize(projection, expert).view(2, rows, columns)
        read = kernel_emulation.dequantize_packed(packed, expert)
        wrong.append(int((read.view(-1, 2, 8, 128).transpose(0, 1).reshape(expected.shape) != expected).sum()))
    return absent(json.dumps(wrong))


def largest_stored_scales():
    """For experts whose largest block scales in the checkpoint are 448, 1 and 2^-9."""
    scales = torch.tensor([448, 1, 2**-9])[:, None, None].expand(3, 64, 4).to(torch.float8_e4m3fn)
    packed = weights.pack_projection(torch.zeros(3, 64, 32, dtype=torch.uint8), scales, torch.ones(3))
    return absent(json.dumps((scales[:, 0, 0].float() * 2**8 / packed.global_scales).tolist()))


def compiled_formats():
    narrow = Tiling(16, 2, 1, 4, 2)
    configs = [
        GemmConfig(each, each) for each in (narrow, replace(narrow, fp8=True), replace(narrow, fuse_up_down=True))
    ]
    kernels = {
        gemm.quantize_kernel(768),
        *RouterTopK(128, 2048, 8, True).kernels,
        nvfp4_gemm.kernel(16),
        nvfp4_gemv.kernel(4),
        *Bf16Moe(1024, 384, 768, 6).kernels,
        PredictorAttention(16, 8, 16, 1e-6).kernel,
        CodeSampler(2048, 1024, 50, 0.8).kernel,
        im2col.KERNEL,
    }
    kernels |= gemm.kernels(configs, Activation.SILU) | gemm.kernels(configs[:1], Activation.RELU2)
    kernels.update(gemv.kernels(PackedLayer(SHAPES["gated"]).experts, 1, 2))
    cubins = [compile_cubin(kernel.name, kernel.preamble) for kernel in kernels]
    pointers = {"words": "*i32", "scales": "*u8", "global_scale": "*fp32"}
    sizes = {"rows": 200, "columns": 176, "padded_rows": 256, "tile_columns": 128}
    kernel = triton.runtime.jit.JITFunction(marlin_layout._marlin_dequant.fn)
    for matrix in ("*bf16", "*fp8e4nv"):
        signature = pointers | {"matrix": matrix} | dict.fromkeys(sizes, "constexpr")
        source = triton.compiler.ASTSource(kernel, signature, sizes)
        cubins.append(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"])
    return absent(json.dumps([cubin[1:4].decode() for cubin in cubins]))


def compilations():
    """The number of NVRTC compilations so far, after each of five starts."""
    counts, uncached = [], compile_cubin.__wrapped__
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, {"VLLM_CACHE_ROOT": folder}),
        mock.patch.object(compiler, "_run_nvrtc", wraps=compiler._run_nvrtc) as nvrtc,
    ):

        def start(preamble=""):
            assert uncached("moe_sum", preamble)[1:4] == b"ELF"
            counts.append(nvrtc.call_count)

        start()
        start()
        (cached,) = compiler.cache_folder().iterdir()
        cached.write_bytes(cached.read_bytes()[:-100])
        start()
        start("#define OTHER")
        os.environ["VLLM_CACHE_ROOT"] = str(cached)
        start()
    return absent(json.dumps(counts))


def selections():
    """By case: the experts' class, and what the plugin logged."""
    enable_plugin()
    weight_only = TINY_MOE | {"quantization_config": modelopt("W4A16_NVFP4")}
    pruning = {"moe_sparsity_config": {"method": "novice", "num_experts": [1]}}
    pruned = TINY_MOE | {"quantization_config": FORMATS[COMPRESSED] | pruning}
    cases = {
        "ModelOpt": (H200, config_for(MODELOPT), {}),
        "weight-only": (H200, engine_config(weight_only), {}),
        "compressed-tensors": (H200, config_for(COMPRESSED), {}),
        "named backend": (H200, config_for(MODELOPT, moe_backend="marlin"), {}),
        "B200": (B200, config_for(MODELOPT), {}),
        "hidden size": (H200, config_for(MODELOPT), {"hidden": 288}),
        "activation": (H200, config_for(MODELOPT), {"activation": "gelu"}),
        "clamp": (H200, config_for(MODELOPT), {"swiglu_limit": 7.0}),
        "bias": (H200, config_for(MODELOPT), {"has_bias": True}),
        "many experts": (H200, config_for(MODELOPT), {"num_experts": 1025}),
        "LoRA": (H200, config_for(MODELOPT, enable_lora=True), {}),
        "pruned": (H200, engine_config(pruned), {}),
    }
    seen = {}
    for case, (gpu, config, options) in cases.items():
        set_capability(gpu)
        with worker_context(config), plugin_log() as lines:
            # Two layers, which must give one line.
            _, layer = (expert_layer(config.quant_config, 64, **options) for _ in range(2))
        seen[case] = [layer.quant_method.experts_cls.__name__, lines]
    return absent(json.dumps(seen))


SHAPES = {
    "gated": Shape(4, 128, 256, 2),
    "GELU, width 176": Shape(4, 176, 256, 2, Activation.GELU_TANH),
    "non-gated": Shape(4, 80, 192, 3, Activation.RELU2),
    "weight on input": Shape(4, 64, 128, 1, weight_on_input=True),
}


def expert_errors():
    enable_plugin()
    errors = {}
    with worker_context() as config, set_forward_context(None, config):
        init_workspace_manager(torch.device("cpu"))
        for name, shape in SHAPES.items():
            for format in (MODELOPT, COMPRESSED):
                layer = RandomLayer(shape, up_over_gate=torch.tensor([0.5, 0.8, 1, 2], dtype=torch.float32))
                batch = layer.batch(7)
                answer = vllm_experts(layer, format=format).forward_modular(*batch)
                errors[f"{name}, {format}"] = relative_error(answer, layer.reference(*batch))
    return absent(json.dumps(errors))


def _dispatched_kernels(layer, experts_layer, tokens):
    with mock.patch.object(gemm, "run") as grouped:
        experts_layer.forward_modular(*layer.batch(tokens))
    return "gemv" if not grouped.called else "fp8" if grouped.call_args.args[1].up.fp8 else "bf16"


def dispatched_kernels():
    """By checkpoint format and PATCHBAY_FP8_PREFILL, for 1, 100 and 1,000 tokens."""
    enable_plugin()
    layer, seen = RandomLayer(SHAPES["gated"]), {}
    with worker_context() as config, set_forward_context(None, config):
        init_workspace_manager(torch.device("cpu"))
        for format, switch in itertools.product((MODELOPT, COMPRESSED, WEIGHT_ONLY), ("", "0", "1", "yes")):
            with mock.patch.dict(os.environ, {FP8_PREFILL_ENV: switch}):
                try:
                    built = vllm_experts(layer, format=format)
                    seen[f"{format}, {switch}"] = [
                        _dispatched_kernels(layer, built, tokens) for tokens in (1, 100, 1000)
                    ]
                except ValueError as error:
                    seen[f"{format}, {switch}"] = str(error)
    return absent(json.dumps(seen))


def _router_inputs(layer):
    return torch.randn(5, layer.shape.hidden).bfloat16(), torch.randn(4, layer.shape.hidden).bfloat16() / 20


def routed_layers():
    """By case: the error of vLLM's runner with the fused router, or the log line that rejects the router."""
    enable_plugin()
    layer, seen = RandomLayer(SHAPES["gated"]), {}
    hidden, gate = _router_inputs(layer)
    cases = {
        "renormalized": {"renormalize": True},
        "not renormalized": {"renormalize": False},
        "sigmoid": {"scoring_func": "sigmoid"},
        "biased": {"e_score_correction_bias": torch.zeros(4, dtype=torch.float32)},
        "own function": {"custom_routing_function": print},
    }
    with worker_context() as config:
        init_workspace_manager(torch.device("cpu"))
        for case, options in cases.items():
            with plugin_log() as lines:
                runner = vllm_routed_experts(layer, gate, **options)
            seen[case] = lines[-1]
            if runner.plugin_router:
                expected = layer.reference(hidden, *softmax_topk(hidden, gate, 2, options["renormalize"]))
                # The fake GPU lacks vLLM's own top-k kernel, so this would raise if the runner ignored the hook.
                with set_forward_context(None, config):
                    seen[case] = relative_error(runner(hidden, hidden), expected)
    return absent(json.dumps(seen))


def moe_layers():
    """By the side on which the router weight applies: the error of the fused MoE layer."""
    enable_plugin()
    from serving.plugins.hopper.layers.moe import Moe
    from serving.plugins.hopper.layers.router import Router

    errors = {}
    with worker_context() as config, set_forward_context(None, config):
        for side, shape in {"output": SHAPES["gated"], "input": SHAPES["weight on input"]}.items():
            layer = RandomLayer(shape)
            hidden, gate = _router_inputs(layer)
            runner = vllm_routed_experts(layer, gate, renormalize=False)
            result = Moe(runner, Router.softmax(runner))(hidden)
            errors[side] = relative_error(
                result, layer.reference(hidden, *softmax_topk(hidden, gate, shape.top_k, False))
            )
    return absent(json.dumps(errors))


def op_errors():
    """By op, its error over its limit; and by kernel, what detects a swap of two arguments."""
    enable_plugin()
    from serving.plugins.hopper.vllm import linear as plugin

    with worker_context(), mock.patch.object(plugin, "dequantize_marlin"):
        cases = launch_cases.op_cases()
    errors = {name: launch_cases.run_case(case) for name, case in cases.items()}
    return absent(json.dumps({"errors": errors, "swaps": launch_cases.swap_outcomes(cases)}))


def speech_errors():
    """Each over its limit."""
    enable_plugin()
    _, code2wav = speech_cases.tiny_models()
    errors = {"streams": speech_cases.streaming_error(code2wav, [1, 26, 130])}
    return absent(json.dumps(errors | {"an evicted stream": speech_cases.eviction_error(code2wav)}))


def memory_against_marlin():
    enable_plugin()
    with worker_context():
        layers = [RandomLayer(Shape(2, width, 256, 1)) for width in (176, 704, 768)]
        ratios = [weight_bytes(vllm_experts(layer)) / weight_bytes(vllm_experts(layer, "marlin")) for layer in layers]
    return absent(json.dumps(ratios))


def nan_scale():
    enable_plugin()
    layer = RandomLayer(SHAPES["gated"])
    layer.down[1].view(torch.uint8)[1, 2, 3] = 127
    with worker_context():
        try:
            vllm_experts(layer, format=COMPRESSED)
        except ValueError as error:
            return absent(json.dumps(str(error)))
    return absent(json.dumps("accepted"))


def dense_layers():
    """By case: the error of a large batch, whether a medium one went to Marlin, and whether it had its locks."""
    enable_plugin()
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    from serving.plugins.hopper.vllm import linear as plugin

    marlin_layout._marlin_dequant = InterpretedFunction(marlin_layout._marlin_dequant.fn)
    # Triton's interpreter truncates where the GPU rounds to BF16.
    unpack = plugin.dequantize_marlin
    plugin.dequantize_marlin = lambda *tensors: unpack(*tensors[:3], tensors[3].float()).bfloat16()
    seen = {}
    with worker_context():
        for rows, columns, format in ((128, 192, MODELOPT), (200, 176, MODELOPT), (192, 64, COMPRESSED)):
            projection = random_projection(1, rows, columns)
            linear = vllm_linear(projection, format=format)
            hidden = torch.randn(2, plugin.MIN_DEQUANTIZE_TOKENS // 2, columns)
            with mock.patch.object(marlin_utils, "get_marlin_workspace") as locks:
                large = linear(hidden).flatten(0, 1)
            error = relative_error(large, hidden.flatten(0, 1).float() @ dequantize(projection).T)
            with mock.patch.object(torch.ops.vllm, "marlin_gemm", side_effect=_zeros) as marlin:
                small = linear(hidden[0, :9])
            went_to_marlin = marlin.call_count == 1 and small.shape == (9, rows)
            seen[f"{rows} x {columns}, {format}"] = [error, went_to_marlin, locks.called]
        operands = (hidden, linear.weight, linear.weight_scale, linear.weight_global_scale, rows, False)
        torch.library.opcheck(torch.ops.vllm.patchbay_nvfp4_linear, operands, test_utils="test_faketensor")
    return absent(json.dumps(seen))


def lm_heads():
    """By hidden size: the kernels that an LM head calls as it loads and as it scores a long prompt."""
    enable_plugin()
    from vllm.model_executor.layers.quantization.utils import marlin_utils

    from serving.plugins.hopper.vllm import linear as plugin

    os.environ[FP8_PREFILL_ENV] = "1"
    kernels, seen = mock.MagicMock(), {}
    plugin.dequantize_marlin, plugin._fp8_linear, nvfp4_gemm.run = kernels.unpack, kernels.fp8, kernels.gemm
    plugin.apply_fp4_marlin_linear, marlin_utils.get_marlin_workspace = kernels.marlin, lambda _: None
    kernels.unpack.side_effect = lambda *tensors: tensors[3]
    kernels.fp8.return_value = kernels.gemm.return_value = kernels.marlin.return_value = torch.zeros(3000, 512)
    with worker_context():
        for columns in (256, 192):
            head = vllm_head(random_projection(1, 512, columns))
            head.quant_method.apply(head, torch.randn(3000, columns))
            seen[columns] = [name for name, *_ in kernels.mock_calls]
            kernels.reset_mock()
    return absent(json.dumps(seen))


def on_an_old_driver():
    enable_plugin()
    from serving.plugins.hopper.vllm.linear import HopperNvFp4LinearKernel

    failure = RuntimeError("CUDA error: the provided PTX was compiled with an unsupported toolchain.")
    torch.ops._C.awq_marlin_repack = mock.Mock(side_effect=failure)
    return absent(json.dumps(HopperNvFp4LinearKernel.is_supported()))


def _zeros(size_m, size_n, **_):
    return torch.zeros(size_m, size_n)
