"""Refuses, within seconds, a start that vLLM would give up on much later and with a stack trace."""

import os
import re
import shutil
import urllib.error
import urllib.request
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from urllib.parse import quote

from serving.catalog.flags import parse_flags
from serving.catalog.pin import current_pin
from serving.catalog.releases import vllm_release
from serving.engine.launch import Launch
from serving.errors import EngineError

SHARED_MEMORY = Path("/dev/shm")

_MIB = 2**20
# vLLM has a queue of up to 240 MiB for the scheduler and one for each worker, and NCCL adds its buffers.
_SHARED_MIB_PER_PROCESS = 256
_SHARED_MIB_FOR_STAGES = 1024

_OLDEST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version
_OLDEST_DRIVER_WITH_COMPATIBILITY = 535
_COMPATIBILITY = "VLLM_ENABLE_CUDA_COMPATIBILITY"

_HUB_SECONDS = 5
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def check_host(launch: Launch, environment: Mapping[str, str]) -> None:
    """Raise EngineError for an old driver, a small /dev/shm, or a checkpoint that cannot be downloaded."""
    environment = {**environment, **launch.plan.env}
    _check_driver(launch, environment)
    _check_shared_memory(launch)
    _check_hub_access(launch, environment)


def _is_on(environment: Mapping[str, str], name: str) -> bool:
    return environment.get(name, "").strip().lower() in ("1", "true", "yes", "on")


def _check_driver(launch: Launch, environment: Mapping[str, str]) -> None:
    if not launch.devices:
        return
    device = launch.devices[0]
    # An image states its CUDA version, which a base such as upstream's -cu129 lowers.
    in_image = environment.get("CUDA_VERSION", "") if environment.get("PATCHBAY_ENGINE_PYTHON") else ""
    cuda = in_image.partition(".")[0] or str(vllm_release(launch.plan.vllm or current_pin().vllm).cuda_major)
    branch = device.driver.partition(".")[0]
    if cuda not in _OLDEST_DRIVER or not branch.isdecimal() or int(branch) >= _OLDEST_DRIVER[cuda]:
        return
    can_bridge = "GeForce" not in device.name and int(branch) >= _OLDEST_DRIVER_WITH_COMPATIBILITY
    if can_bridge and _is_on(environment, _COMPATIBILITY):
        return
    instead = f", or set {_COMPATIBILITY}=1 to use CUDA's compatibility libraries" if can_bridge else ""
    raise EngineError(
        f"The NVIDIA driver is {device.driver}, and the engine's CUDA {cuda} needs {_OLDEST_DRIVER[cuda]} or later. "
        f"Upgrade the host's driver{instead}."
    )


def _check_shared_memory(launch: Launch) -> None:
    plan = launch.plan
    needed = _SHARED_MIB_PER_PROCESS * (plan.gpu_count // plan.nodes + 1) if plan.gpu_count > 1 else 0
    if plan.engine == "omni":
        needed = max(needed, _SHARED_MIB_FOR_STAGES)
    if not SHARED_MEMORY.is_dir():
        return
    usage = shutil.disk_usage(SHARED_MEMORY)
    # A tmpfs with no limit reports a size of 0.
    if usage.total and usage.free < needed * _MIB:
        raise EngineError(
            f"{SHARED_MEMORY} has {usage.free // _MIB} MiB free, and the processes of '{plan.name}' need at least "
            f"{needed} MiB. Give `docker run` --shm-size=16g, or mount an emptyDir with medium: Memory there."
        )


def _check_hub_access(launch: Launch, environment: Mapping[str, str]) -> None:
    checkpoint, revision = launch.plan.checkpoint, launch.plan.revision or "main"
    flags = {flag.name for flag in parse_flags(launch.plan.flags)}
    fetched_otherwise = _is_on(environment, "VLLM_USE_MODELSCOPE") or flags & {"hf-token", "hf-config-path"}
    if fetched_otherwise or not _HUB_ID.fullmatch(checkpoint) or Path(checkpoint).exists():
        return
    home = _hub_home(environment)
    cache = Path(environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE") or home / "hub")
    # With a download in the cache, vLLM carries on without the hub.
    if any(cache.expanduser().glob(f"models--{checkpoint.replace('/', '--')}/snapshots/*/*.json")):
        return
    if _is_on(environment, "HF_HUB_OFFLINE"):
        raise EngineError(
            f"HF_HUB_OFFLINE is set, and {checkpoint} is not in {cache}. "
            "Name a folder of weights with --checkpoint, or a hub cache that has them with HF_HUB_CACHE."
        )
    endpoint = (environment.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    token = _hub_token(environment)
    refusal = _hub_refusal(f"{endpoint}/{checkpoint}/resolve/{quote(revision, safe='')}/config.json", token)
    remedy = "check that HF_TOKEN belongs to that account and may read it" if token else "set HF_TOKEN to its token"
    problems = {
        "GatedRepo": f"{checkpoint} is gated. Accept its licence on its page with an account, and {remedy}.",
        "RepoNotFound": f"{endpoint} shows no checkpoint {checkpoint}. If it is private to an account, {remedy}.",
        "RevisionNotFound": f"{checkpoint} has no revision '{revision}'.",
    }
    if refusal in problems:
        raise EngineError(problems[refusal])


def _hub_home(environment: Mapping[str, str]) -> Path:
    caches = environment.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expandvars(environment.get("HF_HOME") or f"{caches}/huggingface")).expanduser()


def _hub_token(environment: Mapping[str, str]) -> str:
    if token := environment.get("HF_TOKEN") or environment.get("HUGGING_FACE_HUB_TOKEN"):
        return token.strip()
    try:
        return Path(environment.get("HF_TOKEN_PATH") or _hub_home(environment) / "token").read_text().strip()
    except (OSError, UnicodeDecodeError):
        return ""


def _hub_refusal(url: str, token: str) -> str | None:
    """The hub's name for its error. A hub that cannot be reached is left to vLLM, which retries."""
    try:
        request = urllib.request.Request(url, method="HEAD")
        if token:
            request.add_unredirected_header("Authorization", f"Bearer {token}")
        with urllib.request.build_opener(_NoRedirects).open(request, timeout=_HUB_SECONDS):
            return None
    except urllib.error.HTTPError as error:
        with error:
            # The hub hides from a stranger whether a repository exists, and then names no error.
            return error.headers.get("X-Error-Code") or ("RepoNotFound" if error.code == 401 else None)
    except (OSError, HTTPException, ValueError):
        return None


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect already says that access is granted."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None
