"""A recipe: one model's checkpoint and flags, and how it is laid out on each GPU."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationInfo,
    field_validator,
    model_validator,
)

from serving.catalog.documents import key_error, load_document
from serving.catalog.gpus import CPU, all_gpus, find_gpu
from serving.catalog.known_answers import KnownAnswers, as_list
from serving.catalog.paths import CONFIGS
from serving.catalog.pin import VERSION, Variant, current_pin
from serving.catalog.settings import Options, Settings
from serving.catalog.suggestions import suggest
from serving.errors import UsageError

RECIPES = CONFIGS / "recipes"
TEMPLATES = CONFIGS / "templates"
REFERENCES = CONFIGS / "references"
NAME_CHARACTERS = "letters, digits, spaces and . _ + -"

Stages = dict[int, dict[str, JsonValue]]

_SET_ELSEWHERE = {
    "model": "the recipe's 'checkpoint' key",
    "revision": "the recipe's 'revision' key",
    "omni": "'engine: omni'",
    "stage-overrides": "the recipe's 'stages' key",
    "host": "patchbay's --host",
    "port": "patchbay's --port",
}


def is_model_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w .+-]*", name))


def _folder_of(info: ValidationInfo) -> Path:
    return Path(info.context["path"]).parent if info.context else Path()


class RecipeSettings(Settings):
    @field_validator("options")
    @classmethod
    def _check_options(cls, options: Options, info: ValidationInfo) -> Options:
        for name, instead in _SET_ELSEWHERE.items():
            if name in options:
                raise key_error(name, f"set '{name}' with {instead}")
        template = options.get("chat-template")
        # vLLM also takes the template's text, which it tells from a path by these characters.
        if not isinstance(template, str) or any(mark in template for mark in "{}\n"):
            return options
        for folder in (_folder_of(info), TEMPLATES):
            if (path := folder / Path(template).expanduser()).is_file():
                return options | {"chat-template": str(path.resolve())}
        raise key_error("chat-template", f"there is no file '{template}' beside the recipe or among the shipped ones")


def _version(text: str) -> str:
    if not VERSION.fullmatch(version := text.removeprefix("v")):
        raise ValueError(f"'{text}' is not a vLLM version. Write it as {current_pin().vllm}")
    return version


def _pinned_version(text: str) -> str:
    version, pinned = text.removeprefix("v"), current_pin().vllm_versions()
    if version not in pinned:
        raise ValueError(f"Patchbay has no vLLM {version}. It has {' and '.join(pinned)}. Name one, or remove this key")
    return version


_Version = Annotated[str, AfterValidator(_version)]
_PinnedVersion = Annotated[str, AfterValidator(_pinned_version)]


class _RecipeLayer(RecipeSettings):
    stages: Stages = Field(
        default_factory=dict,
        description="With `engine: omni`: each stage's settings by number, as in vllm-omni's `--stage-overrides`.",
    )
    on_vllm: dict[_Version, RecipeSettings] = Field(
        default_factory=dict, description="More `options` and `env` for one vLLM release, by its version."
    )

    @field_validator("stages")
    @classmethod
    def _normalise_stages(cls, stages: Stages) -> Stages:
        return {
            number: {
                name.replace("-", "_"): str(value) if name == "devices" else value for name, value in stage.items()
            }
            for number, stage in stages.items()
        }

    def layers(self, vllm: str) -> list[Settings]:
        """Return these settings, followed by their `on-vllm` settings for this release."""
        return [self, self.on_vllm[vllm]] if vllm in self.on_vllm else [self]

    def unpinned_releases(self) -> list[str]:
        return [vllm for vllm in self.on_vllm if vllm not in current_pin().vllm_versions()]


class Layout(_RecipeLayer):
    """One way to place a recipe on one kind of GPU, or the reason that there is none."""

    count: int = Field(
        default=1,
        gt=0,
        description="GPUs, over all nodes. Tensor parallelism uses them unless an option says otherwise.",
    )
    nodes: int = Field(default=1, gt=0, description="Nodes, joined by pipeline parallelism.")
    unsupported: str | None = Field(default=None, description="The reason that the recipe does not run on this GPU.")
    verified: str | None = Field(
        default=None, description="What has been run with this layout, for `patchbay recipes`."
    )

    @model_validator(mode="after")
    def _check_nodes(self) -> Self:
        if self.count % self.nodes:
            raise ValueError(f"{self.count} GPUs do not divide among {self.nodes} nodes")
        return self

    @property
    def per_node(self) -> int:
        return self.count // self.nodes


def _normalise_gpus(data: Any) -> Any:
    if not isinstance(data, dict):
        return data
    gpus: dict[str, Any] = {}
    for key, layouts in data.items():
        try:
            name = find_gpu(str(key)).name
        except UsageError as error:
            raise key_error(key, str(error)) from None
        if name in gpus:
            raise key_error(key, f"'{name}' is given twice")
        gpus[name] = as_list(layouts or {})
    return gpus


_LayoutsByGpu = Annotated[
    dict[str, tuple[Layout, ...]],
    BeforeValidator(_normalise_gpus, json_schema_input_type=dict[str, Layout | list[Layout] | None]),
]


class Recipe(_RecipeLayer):
    # A file may leave the name out.
    model_config = ConfigDict(json_schema_extra={"required": ["checkpoint", "gpus"]})

    name: str = Field(
        description="The `model` that clients send. The checkpoint's id works too. Default: the file's name."
    )
    description: str = Field(default="", description="One line, for `patchbay recipes`.")
    checkpoint: str = Field(
        min_length=1, description="A hub id or a folder. One that starts with `.` is relative to the recipe."
    )
    revision: str | None = Field(default=None, description="A branch, tag or commit on the hub.")
    model_type: str | None = Field(
        default=None, description="The `model_type` in `config.json` that the recipe's template and parsers are for."
    )
    engine: Variant = Field(default="text", description="`text`, or `omni` to run under vllm-omni.")
    vllm: _PinnedVersion | None = Field(default=None, description="The vLLM release to stay on. Default: the newest.")
    weights_gb: float | None = Field(
        default=None,
        gt=0,
        description="The checkpoint's size, in 10^9 bytes. Rules out layouts with too little GPU memory.",
    )
    gpus: _LayoutsByGpu = Field(
        min_length=1, description="For each GPU, by its name, a layout or a list of them with the preferred one first."
    )
    adapters: dict[str, Annotated[str, Field(min_length=1)]] = Field(
        default_factory=dict,
        description="LoRA adapters: each one's hub id or folder, under the `model` that clients send for it. "
        "Above rank 16, set the option `max-lora-rank`.",
    )
    known_answers: KnownAnswers = Field(
        default_factory=KnownAnswers, description="Prompts for the gateway's wrong-answer guard."
    )
    reference: Path | None = Field(
        default=None,
        description="A file from `patchbay reference`, beside the recipe or shipped, for `eval` and the guard.",
    )

    @model_validator(mode="before")
    @classmethod
    def _name_after_file(cls, data: Any, info: ValidationInfo) -> Any:
        if isinstance(data, dict) and info.context:
            return {"name": Path(info.context["path"]).stem, **data}
        return data

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not is_model_name(name):
            raise ValueError(f"'{name}' cannot name a model. Give 'name' in {NAME_CHARACTERS}")
        return name

    @field_validator("adapters")
    @classmethod
    def _locate_adapters(cls, adapters: dict[str, str], info: ValidationInfo) -> dict[str, str]:
        for name in adapters:
            if not is_model_name(name):
                raise key_error(name, f"'{name}' cannot name an adapter. Use {NAME_CHARACTERS}")
            if name in (info.data.get("name"), info.data.get("checkpoint")):
                raise key_error(name, f"'{name}' is the model's own name")
        return {name: cls._locate_folder(place, info) for name, place in adapters.items()}

    @field_validator("gpus")
    @classmethod
    def _inherit_layouts(cls, gpus: dict[str, tuple[Layout, ...]]) -> dict[str, tuple[Layout, ...]]:
        return gpus | {
            name: tuple(layout.model_copy(update={"verified": None}) for layout in gpus[gpu.layouts_of])
            for name, gpu in all_gpus().items()
            if name not in gpus and gpu.layouts_of in gpus
        }

    @field_validator("checkpoint")
    @classmethod
    def _locate_folder(cls, checkpoint: str, info: ValidationInfo) -> str:
        if checkpoint.startswith((".", "~")):
            return os.path.normpath(_folder_of(info).absolute() / Path(checkpoint).expanduser())
        return checkpoint

    @field_validator("reference")
    @classmethod
    def _locate_reference(cls, reference: Path, info: ValidationInfo) -> Path:
        # The file need not exist yet, because `patchbay reference` creates it from the recipe.
        beside = Path(os.path.normpath(_folder_of(info).absolute() / reference.expanduser()))
        return REFERENCES / reference if not beside.exists() and (REFERENCES / reference).is_file() else beside

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        staged = self.stages or any(layout.stages for layouts in self.gpus.values() for layout in layouts)
        if staged and self.engine != "omni":
            raise ValueError("'stages' needs 'engine: omni'")
        if self.vllm and self.vllm not in (versions := current_pin().vllm_versions(self.engine)):
            raise key_error("vllm", f"the {self.engine} engine runs on vLLM {' or '.join(versions)}")
        return self

    @property
    def has_shipped_reference(self) -> bool:
        return self.reference is not None and self.reference.parent == REFERENCES

    @property
    def cpu_only(self) -> bool:
        return list(self.gpus) == [CPU]


def shipped_recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def is_recipe_name_or_file(name: str) -> bool:
    """Whether the name is a shipped recipe or a YAML file, for commands that also take a checkpoint."""
    return name.lower() in shipped_recipe_names() or name.lower().endswith((".yaml", ".yml"))


def load_recipe(name: str) -> Recipe:
    """Load a shipped recipe by name, or a user's by path."""
    names = shipped_recipe_names()
    if name.lower() in names:
        return load_document(RECIPES / f"{name.lower()}.yaml", Recipe)
    if is_recipe_name_or_file(name) or Path(name).is_file():
        return load_document(Path(name).expanduser(), Recipe)
    raise UsageError(f"Unknown recipe '{name}'. {suggest(name, names)} The path of a recipe file also works.")
