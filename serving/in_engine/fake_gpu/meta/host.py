"""The target image, whatever this host has."""

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from serving.in_engine import sandbox
from serving.in_engine.fake_gpu.meta import StandInGapError, simulated_values
from serving.messages.dry_load import LIBRARIES


def install(scratch: Path, without: Iterable[str]) -> None:
    """Call before torch is imported."""
    sandbox.isolate(scratch)
    for module in (module for library in without for module in LIBRARIES[library]):
        sys.modules[module] = None  # type: ignore[assignment]
    sys.addaudithook(_refuse_network)
    which = shutil.which

    def find_program(*args: Any, **kwargs: Any) -> Any:
        if not (found := which(*args, **kwargs)):
            simulated_values.note()  # the image may have it
        return found

    shutil.which = find_program


def _refuse_network(event: str, _: tuple[Any, ...]) -> None:
    if event == "socket.connect":
        raise StandInGapError("the dry load opens no connection")
