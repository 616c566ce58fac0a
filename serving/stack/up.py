"""What `patchbay up` starts: the gateway, configured for the engines beside it."""

import contextlib
import json
import os
import shlex
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import typer
import yaml

from serving.catalog.flags import parse_flags
from serving.catalog.plan import LaunchPlan
from serving.engine.checkpoints.pinning import pinned
from serving.engine.host_checks import check_host
from serving.engine.launch import Launch
from serving.engine.ports import LOOPBACK, claimed_port, reserved_port
from serving.environments import store
from serving.environments.building import engine_python
from serving.errors import PatchbayError, UsageError
from serving.stack.fitting import reference_for
from serving.stack.placement import Placement
from serving.stack.running_gateway import GatewayAddress
from serving.stack.sharing import can_sleep, check_host_memory, fit_for_sleep, rivals_of
from serving.stack.supervised import Care
from serving.stack.supervisor import Supervisor
from serving.stack.turns import TurnRules

_WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}


@dataclass(frozen=True, kw_only=True)
class Upkeep:
    """The choices of `up` about restarts and turns. With no word on `spare`, engines on GPUs have one."""

    wait: float = 600
    take_turns: bool = False
    sleep: bool = True
    spare: bool | None = None
    rules: TurnRules = field(default_factory=TurnRules)

    def care_of(self, plan: LaunchPlan, *, has_rivals: bool) -> Care:
        rests = has_rivals or self.rules.idle is not None
        spare = plan.gpu.card is not None if self.spare is None else self.spare
        return Care(sleeps=rests and self.sleep and can_sleep(plan), spare=spare and plan.engine == "text")


def run_stack(placements: Sequence[Placement], host: str, port: int, guard: str, upkeep: Upkeep | None = None) -> None:
    upkeep = upkeep or Upkeep()
    rivals = rivals_of(placements, forced=upkeep.take_turns)
    cares = {each.plan.name: upkeep.care_of(each.plan, has_rivals=each.plan.name in rivals) for each in placements}
    sleepers = {name for name, care in cares.items() if care.sleeps}
    placements = [
        fit_for_sleep(each, len(sleepers.intersection(rivals.get(each.plan.name, ()))))
        if each.plan.name in sleepers
        else each
        for each in placements
    ]
    check_host_memory([each for each in placements if each.plan.name in sleepers])
    keys = [key.strip() for key in os.environ.get("PATCHBAY_API_KEYS", "").split(",") if key.strip()]
    address = GatewayAddress(_WILDCARDS.get(host, host), port, keys[0] if keys else None)
    folder = store.home() / "runs" / str(port)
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
            plan = pinned(replicas[0].plan, typer.echo)
            launches[name] = [replace(launch, plan=plan) for launch in replicas]
        config = folder / "gateway.yaml"
        try:
            supervisor = stack.enter_context(Supervisor(address, folder, typer.echo, rivals, upkeep.rules))
            config.write_text(yaml.safe_dump(gateway_config(placements, launches, guard, upkeep.wait), sort_keys=False))
        except OSError as error:
            raise PatchbayError(
                f"Cannot write in {folder}: {error.strerror}. PATCHBAY_HOME can name another place."
            ) from None
        gateway = [sys.executable, "-m", "serving.cli", "gateway", "--config", str(config)]
        supervisor.start_gateway([*gateway, "--host", host, "--port", str(port)])
        pythons = {each.recipe.name: engine_python(each.plan.engine, vllm=each.plan.vllm) for each in placements}
        for name, replicas in launches.items():
            for number, launch in enumerate(replicas, start=1):
                label = name if len(replicas) == 1 else f"{name}-{number}"
                supervisor.start_engine(label, launch, pythons[name], cares[name])
        if rivals:
            typer.echo(f"{' and '.join(sorted(rivals))} take turns. Each is started once before any is ready.")
        supervisor.run(lambda model: typer.echo(f"\n{model} is ready. Try:\n\n{curl_line(address, model)}\n"))


def check_launch(launch: Launch) -> None:
    """For an engine that Patchbay itself must reach."""
    launch.check()
    check_host(launch, os.environ)
    plan = launch.plan
    if taken := {"host", "port", "uds", "api-key"} & {flag.name for flag in parse_flags(plan.flags)}:
        raise UsageError(
            f"--{taken.pop()} would cut Patchbay off from its engine. Put --host and --port before the `--`, "
            "and keys in PATCHBAY_API_KEYS."
        )
    if plan.name not in plan.served_names:
        raise UsageError(f"--served-model-name must include '{plan.name}', the name under which the gateway lists it.")


def gateway_config(
    placements: Sequence[Placement], launches: Mapping[str, Sequence[Launch]], guard: str, wait: float = 0
) -> dict[str, Any]:
    # Two recipes of one checkpoint cannot both answer to its id.
    uses = Counter(name for placement in placements for name in placement.plan.served_names)
    models: dict[str, dict[str, Any]] = {}
    for placement in placements:
        recipe = placement.recipe
        answers = recipe.known_answers.model_dump(mode="json", by_alias=True)
        if placement.plan.checkpoint != recipe.checkpoint:
            # What was confirmed for the recipe's checkpoint says nothing about another.
            answers["confirmed"] = False
        if guard == "enforce" and answers["prompts"] and placement.plan.value("load-format") == "dummy":
            _warn(f"Random weights fail the known answers, so '{recipe.name}' will be served only with --guard warn.")
        models[recipe.name] = {
            "replicas": [f"http://{launch.host}:{launch.port}" for launch in launches[recipe.name]],
            "aliases": [name for name in placement.plan.served_names if name != recipe.name and uses[name] == 1],
            "known-answers": answers,
            "guard": guard,
            "wait": wait,
        }
        if recipe.adapters:
            models[recipe.name]["adapters"] = list(recipe.adapters)
        if reference_for(recipe, placement.plan, _warn):
            confirmed = not recipe.has_shipped_reference
            models[recipe.name] |= {"reference": str(recipe.reference), "reference-confirmed": confirmed}
    if not uses["default"]:
        models[placements[0].recipe.name]["aliases"].append("default")
    return {"models": models}


def _warn(text: str) -> None:
    typer.echo(f"patchbay: warning: {text}", err=True)


def curl_line(address: GatewayAddress, model: str) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    words = ["curl", f"{address.url}/v1/chat/completions", "-H", "Content-Type: application/json"]
    line = shlex.join([*words, "-d", json.dumps(body)])
    if address.api_key:
        # The shell fills the key in, so that it is never printed.
        return line + ' -H "Authorization: Bearer ${PATCHBAY_API_KEYS%%,*}"'
    return line + (' -H "Authorization: Bearer YOUR_KEY"' if os.environ.get("PATCHBAY_API_KEYS_FILE") else "")
