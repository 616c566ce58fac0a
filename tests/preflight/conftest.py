import os
from contextlib import ExitStack, nullcontext

import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import Overrides, presets
from serving.preflight.check import Check, open_session
from serving.preflight.deployment import Deployment, recipe_for
from serving.preflight.session import Session
from tests.checkpoints.published import twin_of


@pytest.fixture(scope="package")
def check():
    """`patchbay check`, with one import of vLLM for each engine and GPU in place of one for each call."""
    sessions = {}

    def shared_session(engine, deployment, without):
        if engine.overlay:
            return open_session(engine, deployment, without)
        key = (engine, deployment.gpu.card, tuple(without))
        if key not in sessions:
            environment = os.environ | presets(deployment.gpu, deployment.plan.vllm)
            sessions[key] = stack.enter_context(Session(engine, deployment.gpu, environment, without))
        return nullcontext(sessions[key])

    def run(target, *flags, gpu="h200", stock=False, without=(), **overrides):
        settings = Overrides(flags=flags, environment=dict(os.environ), **overrides)
        recipe = recipe_for(str(target), settings)
        deployment = Deployment(
            reference=str(target), recipe=recipe, gpu=find_gpu(gpu), gpu_spelling=gpu, overrides=settings
        )
        return Check(deployment, stock=stock, without=without, sessions=shared_session).run()

    with ExitStack() as stack:
        yield run


@pytest.fixture(scope="session")
def twin(tmp_path_factory):
    """The folder of a published checkpoint's header-only twin."""
    root = tmp_path_factory.mktemp("twins")
    return lambda checkpoint: str(twin_of(checkpoint, root))
