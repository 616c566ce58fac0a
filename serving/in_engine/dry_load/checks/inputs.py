"""Checks the tokenizer, the chat template and the multimodal processor. These run for real, with no fakes."""

import re
import traceback
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import PreTrainedTokenizerBase
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.renderers.hf import load_chat_template, resolve_chat_template
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.tokenizers.registry import tokenizer_args_from_config
from vllm.v1.core.encoder_cache_manager import compute_mm_encoder_budget

from serving.in_engine.dry_load.errors.classification import explain, explain_files
from serving.messages.dry_load import DryLoadResult, Problem

_SAMPLE = "Hello, world"
_CHAT = [{"role": "user", "content": _SAMPLE}, {"role": "assistant", "content": _SAMPLE}]
# Models pad their vocabulary by a few percent.
_MIN_VOCAB_FRACTION = 0.75
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>|<\w+_of_\w+>|\[/?INST\]")


def check_inputs(config: Any, template: str | None, *, header_only: bool) -> DryLoadResult:
    """Returns the problems found. A header-only checkpoint has no tokenizer, so only its media sizes are checked."""
    model, outcome = config.model_config, DryLoadResult()
    try:
        if not header_only and not model.skip_tokenizer_init:
            outcome.problems += _text_problems(model, template)
        if model.supports_multimodal_inputs and all(problem.severity == "warning" for problem in outcome.problems):
            outcome.problems += _media_problems(config, header_only=header_only)
    except Exception as error:  # noqa: BLE001 - the verdict on the weights does not depend on this
        traceback.print_exception(error)
        outcome.problems.append(Problem(kind="not-simulated", severity="unknown", message=str(error)[:200]))
    unknown = [problem for problem in outcome.problems if problem.severity == "unknown"]
    outcome.problems = [problem for problem in outcome.problems if problem not in unknown]
    if unknown and not header_only:
        outcome.notes.append(f"The tokenizer, template and processor could not all be checked: {unknown[0].message}")
    return outcome


def _text_problems(model: Any, template: str | None) -> Iterator[Problem]:
    try:
        tokenizer = cached_tokenizer_from_config(model)
        token_ids = tokenizer.encode(_SAMPLE, add_special_tokens=False)
    except Exception as error:  # noqa: BLE001 - any error from vLLM is a result to report
        yield explain_files(error, "tokenizer")
        return
    rows, entries = model.get_vocab_size(), tokenizer.vocab_size
    if not set(token_ids) - set(tokenizer.all_special_ids):
        message = f"The tokenizer has no vocabulary: it reads '{_SAMPLE}' as {token_ids}. vLLM would answer wrongly."
        yield Problem(kind="tokenizer", message=message)
    elif rows and max(entries - 1, getattr(tokenizer, "eos_token_id", None) or 0) >= rows:
        message = f"The tokenizer has {len(tokenizer):,} tokens and the model {rows:,}, so it is another model's."
        yield Problem(kind="tokenizer", message=message)
    elif len(tokenizer) < _MIN_VOCAB_FRACTION * rows:
        message = f"The tokenizer has only {len(tokenizer):,} tokens and the model {rows:,}. It may be another model's."
        yield Problem(kind="tokenizer", severity="warning", message=message)
    elif _renders_with_a_template(model, tokenizer):
        yield from _template_problems(model, tokenizer, template)


def _renders_with_a_template(model: Any, tokenizer: Any) -> bool:
    """Whether chat prompts come from a Jinja template. gpt-oss and non-HF tokenizer modes build them in code."""
    chats = model.runner_type == "generate" and not model.is_encoder_decoder and model.hf_config.model_type != "gpt_oss"
    return chats and isinstance(tokenizer, PreTrainedTokenizerBase) and tokenizer_args_from_config(model)[0] == "hf"


def _template_problems(model: Any, tokenizer: Any, given: str | None) -> Iterator[Problem]:
    loaded = load_chat_template(given)
    if not (template := resolve_chat_template(tokenizer, loaded, None, model_config=model)):
        message = "The checkpoint has no chat template, so vLLM starts but rejects every chat request."
        yield Problem(kind="template", severity="warning", message=message)
        return
    try:
        prompt = tokenizer.apply_chat_template(_CHAT, chat_template=template, tokenize=False)
    except TemplateSyntaxError as error:
        message = f"The chat template does not compile, so every chat request fails. Line {error.lineno}: {error}"
        yield Problem(kind="template", message=message.partition("\n")[0])
        return
    except Exception:  # noqa: BLE001 - a template may require a different conversation format
        return
    unknown = sorted({token for token in _SPECIAL_TOKEN.findall(prompt) if len(tokenizer.tokenize(token)) > 2})
    if unknown and (tokenizer.eos_token or "") not in prompt:
        message = f"The chat template may be another model's: the tokenizer has no token for {', '.join(unknown[:3])}."
        yield Problem(kind="template", severity="warning", message=message)


def _media_problems(config: Any, *, header_only: bool) -> Iterator[Problem]:
    model = config.model_config
    info = MULTIMODAL_REGISTRY.get_processing_info(model)
    try:
        if not header_only:
            _load_processor(MultiModalBudget(config, MULTIMODAL_REGISTRY))
        elif sizes := _sizes_by_config(info, model):
            compute_mm_encoder_budget(config.scheduler_config, sizes)
    except Exception as error:  # noqa: BLE001 - any error from vLLM is a result to report
        frames = {frame.f_code.co_name: frame for frame, _ in traceback.walk_tb(error.__traceback__)}
        if budget := frames.get(compute_mm_encoder_budget.__name__):
            yield _larger_than_a_batch(budget.f_locals["mm_max_toks_per_item"], config.scheduler_config)
        elif any(frame.f_globals["__name__"] == "vllm.transformers_utils.processor" for frame in frames.values()):
            yield explain_files(error, "processor")
        else:
            yield explain(error, kind="processor")


def _load_processor(budget: Any) -> None:
    """Loads the processor. If a model takes its media sizes from the config, vLLM first loads it when profiling."""
    with suppress(Exception):
        budget.processor.info.get_hf_processor()
        return
    # This takes seconds, but only it shows whether the model works without a Transformers processor.
    budget.get_dummy_encoder_profile_inputs()


def _sizes_by_config(info: Any, model: Any) -> dict[str, int]:
    """Returns the maximum tokens of one item of each modality, if the model knows them without its processor."""
    with suppress(Exception):
        counts = {kind: 1 for kind, limit in info.allowed_mm_limits.items() if limit}
        sizes = info.get_mm_max_tokens_per_item(model.max_model_len, counts)
        return {kind: sizes[kind] for kind in counts if kind in sizes}
    return {}


def _larger_than_a_batch(sizes: dict[str, int], scheduler: Any) -> Problem:
    kind = max(sizes, key=sizes.__getitem__)
    message = (
        f"One {kind} item takes up to {sizes[kind]:,} tokens and cannot be split between batches, "
        f"but --max-num-batched-tokens is {scheduler.max_num_batched_tokens:,}."
    )
    return Problem(kind="media", message=message, subject="--max-num-batched-tokens", suggestion=str(sizes[kind]))
