"""Prepares the launches for `patchbay up`, and runs them and the gateway under a supervisor."""

import contextlib
import os
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from serving.catalog.paths import home
from serving.catalog.plan import LaunchPlan
from serving.engine.checkpoints.pinned_plan import pin_plan
from serving.engine.host_checks import check_launch
from serving.engine.launch import Launch
from serving.engine.ports import LOOPBACK, claimed_port, reserved_port
from serving.environments.builder import engine_python
from serving.stack.gateway_config import gateway_config
from serving.stack.gpu_sharing import can_sleep, check_host_memory, find_conflicts, with_sleep_mode
from serving.stack.log_files import replace_file, warn_unwritable
from serving.stack.placement import Placement
from serving.stack.supervised_engine import EnginePolicy
from serving.stack.supervised_gateway import GatewayAddress
from serving.stack.supervisor import Supervisor
from serving.stack.swap_policy import SwapPolicy

_WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}


@dataclass(frozen=True, kw_only=True)
class SupervisorOptions:
    """The restart and swap options of `up`. With a `spare` of None, engines on GPUs get a spare."""

    wait: float = 600
    take_turns: bool = False
    sleep: bool = True
    spare: bool | None = None
    swap_policy: SwapPolicy = field(default_factory=SwapPolicy)

    def engine_policy(self, plan: LaunchPlan, *, has_conflicts: bool) -> EnginePolicy:
        may_sleep = has_conflicts or self.swap_policy.idle is not None
        spare = plan.gpu.card is not None if self.spare is None else self.spare
        return EnginePolicy(sleeps=may_sleep and self.sleep and can_sleep(plan), spare=spare and plan.engine == "text")


def run_stack(
    placements: Sequence[Placement],
    host: str,
    port: int,
    guard: str,
    options: SupervisorOptions,
    *,
    say: Callable[[str], None],
    warn: Callable[[str], None],
    on_ready: Callable[[str, str], None],
) -> None:
    """Serve until a signal stops it. `on_ready` is called once for each model, with its name and the gateway's URL."""
    conflicts = find_conflicts(placements, forced=options.take_turns)
    policies = {
        each.plan.name: options.engine_policy(each.plan, has_conflicts=each.plan.name in conflicts)
        for each in placements
    }
    sleepers = {name for name, policy in policies.items() if policy.sleeps}
    placements = [
        with_sleep_mode(each, len(sleepers.intersection(conflicts.get(each.plan.name, ()))))
        if each.plan.name in sleepers
        else each
        for each in placements
    ]
    check_host_memory([each for each in placements if each.plan.name in sleepers])
    address = GatewayAddress(_WILDCARDS.get(host, host), port)
    folder = home() / "runs" / str(port)
    if any("VLLM_API_KEY" in each for each in (os.environ, *(placement.plan.env for placement in placements))):
        warn("VLLM_API_KEY is not used: the engines get a key of their own. Put clients' keys in PATCHBAY_API_KEYS.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(claimed_port(host, port))
        launches = {
            placement.recipe.name: [
                Launch(plan=placement.plan, devices=devices, host=LOOPBACK, port=stack.enter_context(reserved_port()))
                for devices in placement.replicas
            ]
            for placement in placements
        }
        for replicas in launches.values():
            check_launch(replicas[0])
        for name, replicas in launches.items():
            plan = pin_plan(replicas[0].plan, say)
            key = secrets.token_hex()
            launches[name] = [replace(launch, plan=plan, api_key=key) for launch in replicas]
        config = yaml.safe_dump(
            gateway_config(placements, launches, guard, options.wait, warn), sort_keys=False
        ).encode()
        _write_copy(config, folder / "gateway.yaml")
        supervisor = stack.enter_context(Supervisor(address, folder, say, conflicts, options.swap_policy))
        supervisor.start_gateway(config, host)
        pythons = {each.recipe.name: engine_python(each.plan.engine, vllm=each.plan.vllm) for each in placements}
        for name, replicas in launches.items():
            for number, launch in enumerate(replicas, start=1):
                label = name if len(replicas) == 1 else f"{name}-{number}"
                supervisor.start_engine(label, launch, pythons[name], policies[name])
        if conflicts:
            say(f"{' and '.join(sorted(conflicts))} take turns. Each is started once before any is ready.")
        supervisor.run(lambda model: on_ready(model, address.url))


def _write_copy(config: bytes, path: Path) -> None:
    """Write a copy of the gateway's config, in which the owner's tools find the engines and their keys."""
    try:
        # Create a new file, because someone may still have an older, world-readable one open.
        path.unlink(missing_ok=True)
        replace_file(path, b"# A copy of what `patchbay up` gave its gateway. Edits have no effect.\n" + config)
        path.parent.chmod(0o700)
    except OSError as error:
        warn_unwritable(path, error)
