"""Rewrites what the Dockerfiles, Compose and the chart must repeat from configs/. With --check, only compares.

Each block lies between a `# BEGIN name` and an `# END name` line. The rest of each file is written by hand.
"""

import json
import math
import re
import sys
from collections.abc import Iterable
from typing import Any

import yaml
from images import GATEWAY, PYTHON_BASE, ROOT, VARIANTS, VERSION, Image, base_variable

from serving.auto_recipe.families import inherited_settings
from serving.catalog.gpus import CPU, Gpu, all_gpus, find_gpu
from serving.catalog.layouts import choose_layout, usable_layouts, why_unsupported
from serving.catalog.paths import CONFIGS
from serving.catalog.pin import current_pin
from serving.catalog.plan import presets
from serving.catalog.recipes import Recipe, load_recipe, shipped_recipe_names
from serving.catalog.releases import vllm_release
from serving.errors import DoesNotFitError
from serving.gateway.config.schema import Limits

Lines = Iterable[str]

_REGISTRY = "${REGISTRY:+${REGISTRY:-}/}"
_PYTHON_BASE = f"${{PYTHON_BASE:-{PYTHON_BASE}}}"
_VOLUME_SIZES_GI = (16, 64, 128, 256, 512, 1024, 2048, 4096)


def _recipes() -> list[Recipe]:
    return [load_recipe(name) for name in shipped_recipe_names()]


def _gpu_models() -> dict[str, Gpu]:
    """Return every GPU by name, including those that use another's presets, such as the H100."""
    files = (yaml.safe_load(path.read_text()) for path in (CONFIGS / "gpus").glob("*.yaml"))
    siblings = [name for file in files for name in file.get("also", ())]
    return {name: find_gpu(name) for name in sorted([*all_gpus(), *siblings])}


def base_stages() -> Lines:
    """Yield a stage `VARIANT-vllmVERSION` for each engine, and `VARIANT-vllm` for a build that names no version."""
    pin = current_pin()
    for variant, vllm in pin.engines():
        base = f"${{BASE:-{vllm_release(vllm).base_image}}}"
        omni = pin.vllm_omni if variant == "omni" else ""
        yield f"FROM {base} AS {variant}-vllm{vllm}"
        yield "ARG BASE"
        yield f'LABEL org.opencontainers.image.base.name="{base}" \\'
        yield f'      patchbay.pin.vllm="{vllm}" patchbay.pin.vllm-omni="{omni}"'
    for variant in VARIANTS:
        own, *older = pin.vllm_versions(variant)
        yield f"FROM {variant}-vllm{own} AS {variant}-vllm"
        if older:
            yield "ARG UNKNOWN_RELEASE"
            yield f'LABEL patchbay.pin.vllm="${{UNKNOWN_RELEASE:-{own}}}"'


def releases() -> Lines:
    for variant in VARIANTS:
        yield f'ARG {variant.upper()}_RELEASES="{" ".join(current_pin().vllm_versions(variant))}"'


def _common_presets(gpu: Gpu) -> dict[str, str]:
    """Return the presets common to all releases. The base decides the release, so `patchbay serve` sets the rest."""
    first, *others = (presets(gpu, vllm) for _, vllm in current_pin().engines())
    return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}


def preset_stages() -> Lines:
    for name, gpu in all_gpus().items():
        settings = {"PATCHBAY_GPU": name} | _common_presets(gpu)
        if any(kernel.is_for_every_model for kernel in gpu.ptx_kernels):
            # NVIDIA's toolkit would stop the container before `patchbay serve` could name the driver that it needs.
            settings["NVIDIA_DISABLE_REQUIRE"] = "1"
        quoted = (f"{variable}={json.dumps(value)}".replace("$", r"\$") for variable, value in settings.items())
        yield f"FROM engine AS {name}"
        yield "ENV " + " \\\n    ".join(quoted)


def _spellings(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z]{2})(?=\d)", " ", name)
    forms = [name, name.upper(), spaced, spaced.upper(), *([] if name == CPU else [f"NVIDIA {spaced.upper()}"])]
    return list(dict.fromkeys(forms))


def _build_arguments(image: Image, gpu: Gpu) -> str:
    arguments = f"GPU: {image.kind}, VARIANT: {image.variant}"
    # With no VLLM_VERSION, the default image uses whichever pinned release BASE has.
    if image.is_older_release or not gpu.card:
        arguments += f', VLLM_VERSION: "{image.release}"'
    if not gpu.card:
        return f'{arguments}, BASE: "{_PYTHON_BASE}", VLLM_FROM: lock'
    return f'{arguments}, BASE: "${{{base_variable(image.release)}:-${{BASE:-}}}}"'


def compose_images() -> Lines:
    for name, gpu in all_gpus().items():
        spellings = [form for key, model in _gpu_models().items() if model.name == name for form in _spellings(key)]
        for image in (Image(name, variant, vllm) for variant, vllm in current_pin().engines()):
            anchor = re.sub(r"[^\w-]", "_", image.suffix)
            yield f"{image.suffix}: &{anchor}"
            yield f"  <<: *{'gpu-engine' if gpu.card else 'engine'}"
            yield f"  image: {_REGISTRY}{image.name}"
            yield f"  build: {{<<: *build, args: {{{_build_arguments(image, gpu)}}}}}"
            variant = "-omni" if image.variant == "omni" else ""
            endings = [*([] if image.is_older_release else ["", "-vllm"]), f"-vllm{image.release}"]
            aliases = (f"{spelling}{variant}{ending}" for spelling in spellings for ending in endings)
            yield from (f"{alias}: *{anchor}" for alias in aliases if alias != image.suffix)


def compose_gateway_image() -> Lines:
    yield f"image: {_REGISTRY}{Image(GATEWAY).name}"
    yield f'build: {{context: ., dockerfile: docker/gateway.Dockerfile, args: {{BASE: "{_PYTHON_BASE}"}}}}'


def _single_node_recipes() -> list[Recipe]:
    def fits_one_node(recipe: Recipe) -> bool:
        return any(layout.nodes == 1 and not layout.unsupported for on in recipe.gpus.values() for layout in on)

    return [recipe for recipe in _recipes() if fits_one_node(recipe)]


def compose_engines() -> Lines:
    for recipe in _single_node_recipes():
        name, prefix = recipe.name, re.sub(r"\W", "_", recipe.name).upper()
        image, environment = CPU, []
        if not recipe.cpu_only:
            image, environment = "${GPU:-h200}", [f"CUDA_VISIBLE_DEVICES${{{prefix}_GPUS:+=${{{prefix}_GPUS:-}}}}"]
        if recipe.engine == "omni":
            image += "-omni"
        else:
            image += f"-vllm${{{prefix}_VLLM:-${{PATCHBAY_VLLM:-{recipe.vllm or ''}}}}}"
            environment.append(f"PATCHBAY_VLLM=${{{prefix}_VLLM:-${{PATCHBAY_VLLM:-}}}}")
        yield f"{name}:"
        yield f'  extends: {{file: docker/engines.yaml, service: "{image}"}}'
        yield f"  profiles: {json.dumps(['', name] if name == 'demo' else [name])}"
        yield f"  command: {name} ${{{prefix}_ARGS:-}}"
        yield f"  environment: {json.dumps(environment)}"
        yield "  volumes: [*cache, *weights]"
        yield f"  networks: {{default: {{aliases: [{name}.patchbay.internal]}}}}"


def compose_models() -> Lines:
    for name in (recipe.name for recipe in _single_node_recipes()):
        yield f'{name}: {{recipe: {name}, replicas: "dns+http://{name}.patchbay.internal.:8000"}}'


def _default_known_answers() -> Any:
    """Return the known-answer prompts that `patchbay up` uses for a checkpoint of no known family."""
    return inherited_settings(None, {}, find_gpu(CPU), 1)["known-answers"]


def compose_known_answers() -> Lines:
    """Yield them in YAML's block style, since a brace would end Compose's `${VAR:+...}` expression."""
    for line in yaml.safe_dump({"known-answers": _default_known_answers()}).splitlines():
        yield f"${{CHECKPOINT:+{line}}}"


def chart_catalog() -> Lines:
    yield f"knownAnswers: {json.dumps(_default_known_answers())}"
    yield f"vllm: {json.dumps({variant: current_pin().vllm_versions(variant) for variant in VARIANTS})}"
    limits = Limits()
    yield f"gatewayLimits: {json.dumps({'bodyMib': limits.body_mib, 'bufferedMib': limits.buffered_mib})}"
    yield "gpus:"
    for name, gpu in _gpu_models().items():
        # The label that NVIDIA's GPU Feature Discovery gives a node.
        product = gpu.card and gpu.card.device_name.replace(" ", "-")
        yield from (f"  {name}:", f"    presets: {gpu.name}", f"    product: {json.dumps(product)}")
        yield from (f"    memoryMib: {gpu.card.memory_mib if gpu.card else 0}", "    images:")
        for variant in VARIANTS:
            images = {vllm: Image(gpu.name, variant, vllm).suffix for vllm in current_pin().vllm_versions(variant)}
            yield f"      {variant}: {json.dumps(images)}"
    yield "recipes:"
    for recipe in _recipes():
        yield f"  {recipe.name}:"
        yield from (f"    {line}" for line in _chart_recipe(recipe))


def _chart_recipe(recipe: Recipe) -> Lines:
    placements, unsupported = {}, {}
    for name, gpu in _gpu_models().items():
        try:
            placements[name] = _placements(recipe, gpu)
        except DoesNotFitError as error:
            unsupported[name] = (why_unsupported(recipe, gpu) or str(error)).rstrip(".")
    # Room for the weights and the compilers' caches, in coarse steps: a claim cannot shrink or, often, grow.
    size = next(size for size in _VOLUME_SIZES_GI if size > (recipe.weights_gb or 0) * 1.1 + 15)
    yield f"engine: {recipe.engine}"
    yield f"vllm: {json.dumps(current_pin().vllm_for(recipe.engine, recipe.vllm))}"
    yield f"cacheSize: {size}Gi"
    for key, by_gpu in (("gpus", placements), ("unsupported", unsupported)):
        yield f"{key}:" if by_gpu else f"{key}: {{}}"
        yield from (f"  {name}: {json.dumps(answer)}" for name, answer in by_gpu.items())


def _placements(recipe: Recipe, gpu: Gpu) -> dict[str, Any]:
    """Return the number of nodes for every GPU count. helm/files/catalog.yaml explains the keys."""

    def nodes(count: int) -> int:
        try:
            return choose_layout(recipe, gpu, count=count).nodes
        except DoesNotFitError:
            return 0

    layouts = usable_layouts(recipe, gpu)
    counts = [layout.count for layout in layouts]
    # A count has no upper bound, but past the widest layout only its division among nodes matters.
    period = math.lcm(*(layout.nodes for layout in layouts))
    wider = sorted(range(max(counts) + 1, max(counts) + 1 + period), key=lambda count: count % period)
    return {
        "counts": counts,
        "nodes": {count: nodes(count) for count in range(1, max(counts) + 1)},
        "wider": [nodes(count) for count in wider],
    }


def blocks() -> dict[str, dict[str, Lines]]:
    version_label = [f'LABEL org.opencontainers.image.version="{VERSION}"']
    return {
        "docker/Dockerfile": {
            "bases": base_stages(),
            "releases": releases(),
            "presets": preset_stages(),
            "labels": version_label,
        },
        "docker/gateway.Dockerfile": {"base": [f"ARG BASE={PYTHON_BASE}"], "labels": version_label},
        "docker/engines.yaml": {"images": compose_images()},
        "compose.yaml": {
            "image": compose_gateway_image(),
            "engines": compose_engines(),
            "answers": compose_known_answers(),
            "models": compose_models(),
        },
        ".env.example": {
            "older": [f"#{name}_VLLM={current_pin().vllm_versions()[-1]}" for name in ("GEMMA_4", "PATCHBAY")]
        },
        "helm/Chart.yaml": {"version": [f"version: {VERSION}", f'appVersion: "{VERSION}"']},
        "helm/files/catalog.yaml": {"catalog": chart_catalog()},
    }


def with_block(text: str, name: str, lines: Lines) -> str:
    [match] = re.finditer(rf"^( *)# BEGIN {name}\b[^\n]*\n(.*?)^\1# END {name}$", text, re.MULTILINE | re.DOTALL)
    return text[: match.start(2)] + "".join(f"{match[1]}{line}\n" for line in lines) + text[match.end(2) :]


def main(*, check: bool) -> None:
    stale = []
    for file, named in blocks().items():
        before = after = (ROOT / file).read_text()
        for name, lines in named.items():
            after = with_block(after, name, lines)
        if after != before:
            stale.append(file)
            if not check:
                (ROOT / file).write_text(after)
    if check and stale:
        sys.exit(f"Out of date: {', '.join(stale)}. Run `make generate-deploy`.")
    print("\n".join(f"Rewrote {file}" for file in stale) or "Everything is up to date.")


if __name__ == "__main__":
    main(check=sys.argv[1:] == ["--check"])
