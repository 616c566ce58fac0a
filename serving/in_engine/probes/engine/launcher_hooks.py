"""Whether vLLM calls the launcher's hooks at each step of engine startup."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from serving.in_engine import versions
from serving.in_engine.fake_gpu.layers import call_with_supported_args, engine_config
from serving.in_engine.probes import ProbeFinding, check_cases, present, probe


@probe("launcher-hooks", "A launcher cannot pre-start the engine core or keep a standby (startup time only)")
def launcher_hooks() -> ProbeFinding:
    if not versions.has_module("vllm.launcher_hooks"):
        return present("this vLLM has no launcher hooks")
    from vllm.launcher_hooks import hooks

    cases = {
        "bind": _calls_bind,
        "before_engines": _calls_before_engines,
        "adopt_core": _adopts_core,
        "unfreeze_heap": _calls_unfreeze_heap,
    }
    return check_cases(
        _check_hook, {name: (is_called, hooks) for name, is_called in cases.items()}, "the hook is called"
    )


def _check_hook(is_called: Callable[[Any], bool], hooks: Any) -> str | None:
    return None if is_called(hooks) else "the hook is not used"


def _calls_bind(hooks: Any) -> bool:
    from vllm.entrypoints.launchers.launcher import create_server_socket

    with mock.patch.object(hooks, "bind") as bind, create_server_socket(("127.0.0.1", 0), reuse_port=False) as sock:
        return bool(bind.called and sock.getsockname()[1] == 0)


def _calls_before_engines(hooks: Any) -> bool:
    from vllm.v1.engine import utils

    with (
        mock.patch.object(hooks, "before_engines", side_effect=SystemExit),
        mock.patch.object(utils, "CoreEngineProcManager", side_effect=ChildProcessError),
    ):
        try:
            utils.launch_core_engines(engine_config(), mock.Mock(), False, mock.Mock()).__enter__()
        except (SystemExit, ChildProcessError) as stop:
            return isinstance(stop, SystemExit)
    return False


def _adopts_core(hooks: Any) -> bool:
    from vllm.v1.engine import core, utils
    from vllm.v1.executor import UniProcExecutor

    config, prestarted = engine_config(), mock.Mock(exitcode=None)
    with (
        mock.patch.object(hooks, "adopt_core", return_value=prestarted) as adopt,
        mock.patch.object(utils, "shutdown"),
        mock.patch("multiprocessing.process.BaseProcess.start") as spawn,
    ):
        manager = call_with_supported_args(
            utils.CoreEngineProcManager,
            local_engine_count=1,
            start_index=0,
            local_start_index=0,
            local_client=True,
            vllm_config=config,
            handshake_address="",
            executor_class=UniProcExecutor,
            log_stats=False,
            collect_stats=False,
        )
    if spawn.called or manager.processes != [prestarted]:
        return False
    name, target, keywords = adopt.call_args.args
    return bool(
        (name, target) == ("EngineCore", core.EngineCoreProc.run_engine_core) and keywords["vllm_config"] is config
    )


def _calls_unfreeze_heap(hooks: Any) -> bool:
    from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture

    with mock.patch.object(hooks, "unfreeze_heap") as unfreeze, freeze_gc_for_cudagraph_capture():
        pass
    return bool(unfreeze.called)
