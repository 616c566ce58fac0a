"""The static check of the vLLM names that Patchbay uses."""

import textwrap

import pytest

from scripts.pin_move import names
from scripts.pin_move.defined_names import DefinedNames
from scripts.pin_move.patched_names import unresolved_names
from scripts.pin_move.used_names import used_names
from serving.catalog.pin import current_pin

INSTALLED = {
    "vllm/__init__.py": "",
    "vllm/_C.abi3.so": "",
    "vllm/envs.py": "variables = {'VLLM_KNOWN': 1}\ndef __getattr__(name): ...",
    "vllm/config/__init__.py": "from .core import Config as Config\nfrom vllm.config.more import *",
    "vllm/config/more.py": "from vllm.config import *\ntry:\n    LIMIT = 1\nexcept ImportError:\n    pass",
    "vllm/config/core.py": """
        from abc import ABC
        from torch.nn import Module
        class Base(ABC):
            def inherited(self):
                local = 1
        class Config(Base):
            field: int
        class Layer(Module): ...
        instance = Config()
    """,
}


def write(folder, files):
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(textwrap.dedent(text))
    return folder


def test_names_are_followed_through_imports_and_bases(tmp_path):
    defined = DefinedNames(write(tmp_path, INSTALLED))
    existing = ["_C.op", "envs.VLLM_KNOWN", "config.LIMIT", "config.Config.field", "config.Config.inherited"]
    existing += ["config.core.Layer.forward", "config.core.instance.anything"]
    removed = ["gone", "_D", "envs.VLLM_GONE", "config.Gone", "config.Config.gone", "config.core.local"]
    assert [name for name in existing + removed if defined.has(f"vllm.{name}")] == existing


def test_imports_attributes_strings_and_settings_are_uses(tmp_path):
    source = """
        from vllm.engine import core
        def first():
            import vllm.config as settings
            settings.Config.check(core.plan)
            with mock.patch.object(core, "hook"), mock.patch("vllm.utils.helper"):
                late = import_or_skip("vllm.late")
                late.run(os.environ["VLLM_READ"], init_logger("vllm.patchbay").info)
        def second(core):
            core.of_an_argument, settings.of_another_function
    """
    files = {"serving/plugins/a.py": source, "configs/gpus/b.yaml": "env:\n  VLLM_SET: 1  # not VLLM_COMMENT"}
    used = used_names(write(tmp_path, files))
    assert {name.removeprefix("vllm.") for name in used} == {
        *("engine.core", "engine.core.plan", "engine.core.hook", "utils.helper", "late", "late.run"),
        *("config", "config.Config", "config.Config.check", "envs.VLLM_READ", "envs.VLLM_SET"),
    }
    assert (used["vllm.engine.core.plan"], used["vllm.envs.VLLM_SET"]) == (
        "serving/plugins/a.py:5",
        "configs/gpus/b.yaml:2",
    )


@pytest.mark.parametrize("vllm", current_pin().vllm_versions())
def test_each_pin_has_every_used_name_except_the_expected_missing_ones(vllm):
    missing = names.missing_names(vllm)
    assert list(names.name_problems(vllm, missing)) == []
    assert names.expected_missing_names(vllm) - missing.keys() == set(), "These entries of missing-names are stale."


def test_only_names_that_a_patch_adds_are_reported(tmp_path):
    stock = {"vllm/__init__.py": "", "vllm/utils.py": "kept = 1", "vllm/router.py": "upstreams_own_mistake\n"}
    added = "def route():\n    from vllm.utils import kept, moved\n    logger.info(kept, moved)\n"
    patched = stock | {"vllm/router.py": stock["vllm/router.py"] + added, "vllm/new.py": "import vllm.gone"}
    folders = write(tmp_path / "patched", patched), write(tmp_path / "stock", stock)
    assert sorted(unresolved_names(*folders, ["vllm/new.py", "vllm/router.py"])) == [
        "vllm/new.py:1, as patched: there is no vllm.gone",
        "vllm/router.py:4, as patched: Undefined name `logger`",
        "vllm/router.py:4, as patched: there is no vllm.utils.moved",
    ]


@pytest.mark.parametrize("vllm", current_pin().vllm_versions())
def test_each_pin_has_every_name_that_its_patches_use(vllm):
    assert list(names.patch_problems(vllm)) == []
