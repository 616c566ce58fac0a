"""The probes' declarations, parsed from their source, because importing a probe needs torch and vLLM."""

import ast
from dataclasses import dataclass
from functools import cache

from serving.catalog.paths import PACKAGE
from serving.messages.probes import Needs


@dataclass(frozen=True)
class Probe:
    """`target` is "module:function". The other fields are the arguments of `@probe`."""

    target: str
    name: str
    fault: str
    needs: Needs = "vllm"


@cache
def all_probes() -> tuple[Probe, ...]:
    probes = []
    for path in sorted((PACKAGE / "in_engine" / "probes").rglob("*.py")):
        module = ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts)
        functions = (node for node in ast.parse(path.read_bytes()).body if isinstance(node, ast.FunctionDef))
        for function in functions:
            for decorator in function.decorator_list:
                if isinstance(decorator, ast.Call) and ast.unparse(decorator.func) == "probe":
                    target = f"{module}:{function.name}"
                    options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in decorator.keywords}
                    probes.append(Probe(target, *map(ast.literal_eval, decorator.args), **options))
    return tuple(probes)
