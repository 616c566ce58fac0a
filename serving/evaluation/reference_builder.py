"""`patchbay reference`: downloads the checkpoint, runs the reference model in an engine, and writes the file."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from serving.catalog.reference_match import fp8_prefill_of, target_of
from serving.catalog.references import FORMAT, Reference, ReferenceText, RenderedChat, TokenScores, compare_scores
from serving.engine.checkpoints.downloads import LoadOptions, download_snapshot
from serving.engine.checkpoints.hub import Hub, is_hub_id
from serving.engine.checkpoints.revisions import pin_commit
from serving.engine.run_in_engine import run_in_engine
from serving.environments.builder import engine_python
from serving.errors import CouldNotTellError, EngineError, UsageError
from serving.evaluation.corpus import load_corpus
from serving.messages.reference import PROGRESS_FILE, Conversation, ReferenceProgress, ReferenceRequest, ReferenceResult
from serving.preflight.checkpoints.reader import is_local
from serving.preflight.deployment import Deployment


def make_reference(
    deployment: Deployment, output: Path, device: str, on_progress: Callable[[ReferenceProgress], None]
) -> Reference:
    plan, texts = deployment.plan, load_corpus()
    target, template, settings = target_of(plan), _template(deployment), _template_settings(deployment)
    fp8_prefill = fp8_prefill_of(plan)
    work = output.with_name(f"{output.name}.partial")
    try:
        work.mkdir(exist_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write beside {output}: {error.strerror}.") from None
    (work / PROGRESS_FILE).unlink(missing_ok=True)

    def poll_progress() -> None:
        with contextlib.suppress(FileNotFoundError):
            on_progress(json.loads((work / PROGRESS_FILE).read_text()))

    try:
        folder, revision = fetch_checkpoint(plan.checkpoint, plan.revision)
        context = deployment.plan.option("max-model-len") or ""
        request = ReferenceRequest(
            folder=str(folder),
            work=str(work.absolute()),
            device=device,
            target=target,
            fp8_prefill=fp8_prefill,
            context=int(context) if context.isdecimal() else None,
            texts=texts.texts,
            long_text=texts.long_text(),
            conversations=[Conversation(messages=c.messages, tools=c.tools) for c in texts.conversations.values()],
            template=template,
            template_settings=settings,
        )
        environment = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ, "HF_HUB_OFFLINE": "1"}
        python = engine_python(plan.engine, vllm=plan.vllm)
        answer = run_in_engine(python, "reference.runner", request, env=environment, meanwhile=poll_progress)
    finally:
        with contextlib.suppress(OSError):
            work.rmdir()
    if "reason" in answer:
        shutil.rmtree(work, ignore_errors=True)
        raise CouldNotTellError(f"Cannot compute a reference for {plan.checkpoint}. {answer['reason']}")
    reference = _assemble(deployment, revision, answer)
    # Renamed into place, so that an existing file is never left half overwritten.
    text = reference.model_dump_json(exclude=None if reference.speech else {"speech"})
    (work / "reference.json").write_text(text + "\n", encoding="utf-8")
    (work / "reference.json").rename(output)
    shutil.rmtree(work)
    return reference


def fetch_checkpoint(checkpoint: str, revision: str | None) -> tuple[Path, str | None]:
    if is_local(checkpoint):
        if not (folder := Path(checkpoint).expanduser().absolute()).joinpath("config.json").is_file():
            raise UsageError(f"{checkpoint} is not a folder with a config.json.")
        return folder, None
    if not is_hub_id(checkpoint):
        raise UsageError(f"'{checkpoint}' is not a recipe, a folder or a hub id such as org/name.")
    hub = Hub()
    try:
        commit = pin_commit(checkpoint, revision, hub)
        return download_snapshot(checkpoint, commit, LoadOptions("safetensors"), hub, say=lambda _: None), commit
    except EngineError as error:
        raise CouldNotTellError(str(error)) from None


def _template(deployment: Deployment) -> str | None:
    template = deployment.plan.option("chat-template")
    return template if not template or "{" in template else Path(template).read_text(encoding="utf-8")


def _template_settings(deployment: Deployment) -> dict[str, object]:
    try:
        return dict(json.loads(deployment.plan.option("default-chat-template-kwargs") or "{}"))
    except (ValueError, TypeError):
        raise UsageError("Give --default-chat-template-kwargs as one JSON object.") from None


def _assemble(deployment: Deployment, revision: str | None, result: ReferenceResult) -> Reference:
    texts = [ReferenceText.model_validate(each) for each in result["texts"]]
    weakened = [
        (text.exact, TokenScores.model_validate(each)) for text, each in zip(texts, result["weakened"], strict=True)
    ]
    conversations = zip(load_corpus().conversations.items(), result["renderings"], strict=True)
    return Reference.model_validate(
        {
            "format": FORMAT if result["speech"] else 1,
            "checkpoint": deployment.plan.checkpoint,
            "revision": revision,
            "gpu": deployment.gpu.name,
            "fp8_cache": result["fp8_cache"],
            "fp8_prefill": result["fp8_prefill"],
            "noisier_switches": result["noisier_switches"],
            "transformers": result["transformers"],
            "weakening": result["weakening"],
            "weakened_error": round(compare_scores(weakened).mean, 5),
            "texts": texts,
            "long": result["long"],
            "speech": result["speech"],
            "conversations": [
                RenderedChat(name=name, renderings=tuple(map(tuple, found)), **chat.model_dump())
                for (name, chat), found in conversations
                if found
            ],
        }
    )
