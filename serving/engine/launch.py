"""The command and environment that start one engine."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from serving.catalog.flags import parse_flags
from serving.catalog.paths import PACKAGE
from serving.catalog.plan import LaunchPlan
from serving.engine.hardware import Device, device_environment
from serving.engine.processes import interpreter_environment
from serving.errors import UsageError

LAUNCHER = PACKAGE / "in_engine" / "launcher.py"


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A launch plan with its devices and its address on this host."""

    plan: LaunchPlan
    devices: list[Device]
    host: str
    port: int
    node_rank: int = 0
    leader: str | None = None
    api_key: str | None = field(default=None, repr=False)
    """The only API key that the engine accepts. It is passed in the environment, because command lines are public."""

    @property
    def authorization(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    @property
    def arguments(self) -> list[str]:
        """Everything after `vllm`."""
        given = {flag.name for flag in parse_flags(self.plan.flags)}
        own = {"host": self.host, "port": str(self.port)}
        if self.plan.nodes > 1 and self.leader:
            own |= {"master-addr": self.leader, "node-rank": str(self.node_rank)}
        words = [word for name, value in own.items() if name not in given for word in (f"--{name}", value)]
        return [*self.plan.arguments, *words, *(["--headless"] if self.node_rank else [])]

    @property
    def settings(self) -> dict[str, str]:
        """The environment variables that Patchbay sets."""
        return {**self.plan.env, **device_environment(self.devices)}

    def command(self, python: Path) -> list[str]:
        # -P keeps the working folder off the import path, where a `vllm` or `serving` would shadow the engine's.
        program = ["-m", "vllm.entrypoints.cli.main"] if self.plan.engine == "omni" else [str(LAUNCHER)]
        return [str(python), "-P", *program, *self.arguments]

    def environment(self, python: Path, inherited: Mapping[str, str]) -> dict[str, str]:
        environment = interpreter_environment(python, {**inherited, **self.settings})
        if self.api_key:
            environment["VLLM_API_KEY"] = self.api_key
        if self.plan.gpu_count > 1:
            # Let vLLM spawn the engine core. The launcher's early core is untested with worker processes.
            environment.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
        return environment

    def check(self) -> None:
        """Raise UsageError for mistakes that vLLM would report only after its imports, or would hang on."""
        plan = self.plan
        if plan.nodes > 1 and "--master-addr" not in (word.partition("=")[0] for word in self.arguments):
            raise UsageError(
                f"'{plan.name}' spans {plan.nodes} nodes. On each, run `patchbay serve` with --leader ADDRESS "
                f"(the first node's) and --node-rank 0 to {plan.nodes - 1}."
            )
        if self.node_rank >= plan.nodes:
            raise UsageError(f"--node-rank must be below {plan.nodes}, the number of nodes of '{plan.name}'.")
        folder = Path(plan.checkpoint)
        looks_like_path = plan.checkpoint.startswith(("/", "./", "../", f"~{os.sep}"))
        if looks_like_path and not folder.exists():
            raise UsageError(f"The checkpoint folder {folder} does not exist.")
        if folder.is_dir() and not any((folder / name).exists() for name in ("config.json", "params.json")):
            raise UsageError(f"{folder} has no config.json. Name the folder that holds it beside the weights.")
