"""Keeps the names of earlier releases importable. The package's own code uses none of them."""

import importlib
import pkgutil
import sys
from collections.abc import Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

# A module, or "module:name", as a release had it, and where that is now. A name's row wins over its module's.
MOVED = {
    "serving.cli.field_report": "serving.evaluation.field_report",
    "serving.cli.local_stack": "serving.stack.up",
    "serving.engine.audit": "serving.verify.audit",
    "serving.engine.diffs": "serving.patching.diffs",
    "serving.engine.environments": "serving.environments.building",
    "serving.engine.forecast": "serving.repinning.forecast",
    "serving.engine.installation": "serving.patching.installation",
    "serving.engine.patching": "serving.patching.applying",
    "serving.engine.placement": "serving.stack.placement",
    "serving.engine.plugin_install": "serving.environments.plugin_install",
    "serving.engine.probe_list": "serving.verify.probe_list",
    "serving.engine.series": "serving.patching.series",
    "serving.engine.store": "serving.environments.store",
    "serving.engine.supervisor": "serving.stack.supervisor",
    "serving.engine.supervisor:GatewayAddress": "serving.stack.running_gateway:GatewayAddress",
    "serving.engine.supervisor:LOOPBACK": "serving.engine.ports:LOOPBACK",
    "serving.engine.supervisor:PROGRESS_SECONDS": "serving.engine.logs:PROGRESS_SECONDS",
    "serving.engine.supervisor:claimed_port": "serving.engine.ports:claimed_port",
    "serving.engine.supervisor:fetch": "serving.engine.asking:fetch",
    "serving.engine.supervisor:reserved_port": "serving.engine.ports:reserved_port",
    "serving.engine.sweep": "serving.verify.sweep",
    "serving.engine.verify": "serving.verify.probing",
    "serving.engine.verify:Verdict": "serving.messages.probes:Presence",
    "serving.engine.workbench": "serving.patching.workbench",
    "serving.gateway.addresses": "serving.gateway.wire.addresses",
    "serving.gateway.affinity": "serving.gateway.api.affinity",
    "serving.gateway.answers": "serving.gateway.api.answers",
    "serving.gateway.answers:Verdict": "serving.gateway.api.answers:Judgement",
    "serving.gateway.call": "serving.gateway.relay.call",
    "serving.gateway.checks": "serving.gateway.fleet.checks",
    "serving.gateway.config": "serving.gateway.config.schema",
    "serving.gateway.deadline": "serving.gateway.wire.deadline",
    "serving.gateway.delivery": "serving.gateway.relay.delivery",
    "serving.gateway.events": "serving.gateway.wire.events",
    "serving.gateway.fleet": "serving.gateway.fleet.rosters",
    "serving.gateway.keys": "serving.gateway.config.keys",
    "serving.gateway.keys:Caller": "serving.gateway.accounts.callers:Caller",
    "serving.gateway.keys:Keyring": "serving.gateway.accounts.callers:Keyring",
    "serving.gateway.link": "serving.gateway.wire.link",
    "serving.gateway.metrics": "serving.gateway.fleet.metrics",
    "serving.gateway.pool": "serving.gateway.fleet.pool",
    "serving.gateway.refusals": "serving.gateway.api.refusals",
    "serving.gateway.relay": "serving.gateway.relay.http",
    "serving.gateway.replica": "serving.gateway.fleet.replica",
    "serving.gateway.routes": "serving.gateway.api.routes",
    "serving.gateway.routing": "serving.gateway.fleet.routing",
    "serving.gateway.scanner": "serving.gateway.api.scanner",
    "serving.gateway.settings": "serving.gateway.config.reloading",
    "serving.gateway.settings:Settings": "serving.gateway.config.reloading:LiveConfig",
    "serving.gateway.sockets": "serving.gateway.relay.sockets",
    "serving.gateway.stored": "serving.gateway.relay.stored",
    "serving.gateway.uploads": "serving.gateway.relay.uploads",
    "serving.gateway.upstream": "serving.gateway.wire.connection",
    "serving.gateway.upstream:EngineClient": "serving.gateway.wire.client:EngineClient",
    "serving.gateway.upstream:ExhaustedError": "serving.gateway.wire.failures:ExhaustedError",
    "serving.gateway.upstream:GoneError": "serving.gateway.wire.failures:GoneError",
    "serving.gateway.upstream:Reply": "serving.gateway.api.reply:Reply",
    "serving.gateway.upstream:StaleError": "serving.gateway.wire.failures:StaleError",
    "serving.gateway.upstream:StalledError": "serving.gateway.wire.failures:StalledError",
    "serving.gateway.upstream:UnreachableError": "serving.gateway.wire.failures:UnreachableError",
    "serving.gateway.upstream:UpstreamError": "serving.gateway.wire.failures:UpstreamError",
    "serving.gateway.upstream:tls_context": "serving.gateway.wire.client:tls_context",
    "serving.gateway.usage": "serving.gateway.api.usage",
    "serving.in_engine.dry_load.messages": "serving.messages.dry_load",
    "serving.in_engine.sweep.cases": "serving.messages.sweep",
    "serving.in_engine.sweep.checkpoints:Settings": "serving.in_engine.sweep.checkpoints:Quantization",
    "serving.in_engine.sweep.pool:SetUpError": "serving.in_engine.forks:SetUpError",
}
_FORMER_MODULES = {name.partition(":")[0] for name in MOVED}


def _forward(module: ModuleType, former: str) -> None:
    """Let `module` answer for the names that `former` had."""

    def find(name: str) -> object:
        if target := MOVED.get(f"{former}:{name}"):
            return pkgutil.resolve_name(target)
        # A module that has become a package.
        if module.__name__ == former and former in MOVED and not name.startswith("__"):
            return getattr(importlib.import_module(MOVED[former]), name)
        if name == "__all__":
            home = importlib.import_module(MOVED.get(former, former))
            left = [row.partition(":")[2] for row in MOVED if row.startswith(f"{former}:")]
            return [each for each in (*vars(home), *left) if not each.startswith("_")]
        raise AttributeError(f"module {former!r} has no attribute {name!r}")

    vars(module)["__getattr__"] = find


class _Remaining(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _forward(module, self.name)


class _Importer:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _FORMER_MODULES:
            return None
        if not (spec := PathFinder.find_spec(name, path)):
            return ModuleSpec(name, _Gone())
        spec.loader = _Remaining(name, str(spec.origin))
        return spec


class _Gone(Loader):
    def exec_module(self, module: ModuleType) -> None:
        # The very module, so that what a program sets on it takes effect.
        sys.modules[module.__name__] = successor = importlib.import_module(MOVED[module.__name__])
        _forward(successor, module.__name__)


def install() -> None:
    sys.meta_path.insert(0, _Importer())
