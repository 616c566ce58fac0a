"""Chooses a recipe's layout for the available GPUs, or explains why none fits."""

from serving.catalog.gpus import Gpu
from serving.catalog.recipes import Layout, Recipe
from serving.errors import DoesNotFitError

# vLLM's default for --gpu-memory-utilization.
DEFAULT_GPU_MEMORY_UTILIZATION = 0.92
NODE_SIZES = (1, 2, 4, 8)


def why_unsupported(recipe: Recipe, gpu: Gpu) -> str | None:
    layouts = recipe.gpus.get(gpu.name)
    if not layouts:
        return "it needs a GPU" if gpu.card is None else "the recipe has no entry for this GPU"
    return layouts[0].unsupported


def usable_layouts(recipe: Recipe, gpu: Gpu) -> list[Layout]:
    """Return the layouts whose GPU memory holds the weights, the preferred one first."""
    if reason := why_unsupported(recipe, gpu):
        others = [name for name, layouts in recipe.gpus.items() if not layouts[0].unsupported]
        raise DoesNotFitError(
            f"'{recipe.name}' does not run on {gpu.name}: {reason}. It runs on: {', '.join(others) or 'nothing'}."
        )
    listed = recipe.gpus[gpu.name]
    candidates = list(listed)
    if recipe.engine == "text" and not any(_weights_fit(recipe, gpu, layout) for layout in listed):
        # On a variant with less memory, such as an H100, use more GPUs.
        widest = max(listed, key=lambda layout: layout.count)
        candidates = [_resized(widest, size * widest.nodes) for size in NODE_SIZES if size > widest.per_node]
    if fitting := [layout for layout in candidates if _weights_fit(recipe, gpu, layout)]:
        return fitting
    assert gpu.card is not None
    raise DoesNotFitError(
        f"'{recipe.name}' has {recipe.weights_gb:g} GB of weights, more than its layouts hold on GPUs of "
        f"{gpu.card.memory_mib / 1024:.0f} GiB. `patchbay recipes` lists smaller checkpoints."
    )


def choose_layout(recipe: Recipe, gpu: Gpu, *, count: int | None = None, available: int | None = None) -> Layout:
    """Return the layout for exactly `count` GPUs, or else the preferred one within `available` GPUs per node."""
    layouts = usable_layouts(recipe, gpu)
    if count is not None:
        layouts = [_with_count(recipe, gpu, layouts, count)]
    for layout in layouts:
        if available is None or layout.per_node <= available:
            return layout
    needed = min(layout.per_node for layout in layouts)
    raise DoesNotFitError(
        f"'{recipe.name}' needs {needed} x {gpu.name} on this host, which has {available}. "
        "`patchbay recipes` lists what needs fewer."
    )


def _with_count(recipe: Recipe, gpu: Gpu, layouts: list[Layout], count: int) -> Layout:
    if exact := [layout for layout in layouts if layout.count == count]:
        return exact[0]
    smaller = [layout for layout in layouts if layout.count < count and count % layout.nodes == 0]
    # Tensor parallelism scales to more GPUs automatically. vllm-omni's stages need explicit devices.
    if smaller and recipe.engine == "text" and gpu.card:
        return _resized(max(smaller, key=lambda layout: layout.count), count)
    nearest = min((layout.count for layout in layouts), key=lambda listed: abs(listed - count))
    raise DoesNotFitError(f"'{recipe.name}' has no layout for {count} x {gpu.name}. The nearest uses {nearest}.")


def _resized(layout: Layout, count: int) -> Layout:
    return layout.model_copy(update={"count": count, "verified": None})


def _weights_fit(recipe: Recipe, gpu: Gpu, layout: Layout) -> bool:
    if gpu.card is None or recipe.weights_gb is None:
        return True
    return recipe.weights_gb * 1e9 < layout.count * gpu.card.memory_mib * 2**20 * DEFAULT_GPU_MEMORY_UTILIZATION
