"""The base images of the tests, made here so that no registry is needed. They are kept between runs."""

import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zlib
from datetime import timedelta
from pathlib import Path

from uv import find_uv_bin

from serving.catalog.pin import current_pin
from serving.environments.builder import engine_python, environment_name
from testkit.tools import skip_or_fail
from tests.deploy.images import REGISTRY, derive, in_image, inspect
from tests.deploy.tools import program, run

PYTHON = f"{REGISTRY}/python:bookworm"
NEWER_NCCL = "2.99.0"

_SEEDED = f"{REGISTRY}/seeded"
_CA_BUNDLE = "/usr/local/share/host-ca-bundle.crt"
_CA_VARIABLES = ("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE")
_INHERITED = ("HF_ENDPOINT", "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT")
# These tests never read a third of an engine. Docker copies it once, and lists it again for every layer.
_UNUSED_FILES = (
    *(f"*.{suffix}" for suffix in ("a", "bc", "cc", "cpp", "cu", "cubin", "cuh", "h", "hpp", "inl", "mo")),
    *(f"*/lib{name}*" for name in ("cudnn_", "cusolverMg", "nccl_m2n", "nvperf_", "nvrtc*.alt.", "nvvm")),
    *(f"{package}/*tests" for package in ("networkx", "numba", "scipy", "sympy")),
    "*triton/backends/*/bin",
    "*triton/backends/*/lib",
    "anthropic/resources",
    "anthropic/types",
    "nvidia/cu*/bin",
    "nvidia/cu*/nvvm",
    "nvidia_cutlass_dsl/*cu12*",
    "tilelang/3rdparty",
    "tokenspeed_triton/_C",
    "vllm/vllm-rs",
)
# Left for the Dockerfile to supply: a package that vLLM imports, and the bytecode of vLLM's top-level modules.
_LEFT_TO_THE_BUILD = ("cachetools*", "vllm/__pycache__")
# Upstream's Dockerfile installs these, and vLLM without its audio extra.
_UPSTREAM_EXTRAS = ("accelerate", "modelscope<1.38", "timm", "runai-model-streamer[s3,gcs,azure]")
# Large packages that stay at the lock's versions. Neither Patchbay nor vllm-omni requires them, so no build moves them.
_KEEP_LOCKED_VERSION = ("anthropic", "nvidia-", "tokenspeed-")


def _exists(image):
    return run("docker", "image", "inspect", image, check=False).returncode == 0


def _import(image, environment, *members):
    """Import the archive that `tar` creates from these arguments. The image is tagged only once it is complete."""
    with subprocess.Popen(["tar", "--create", "--blocking-factor=128", *members], stdout=subprocess.PIPE) as tar:
        changes = (f"--change=ENV {variable}" for variable in environment)
        digest = run("docker", "import", *changes, "-", stdin=tar.stdout).stdout.strip()
    # Status 1 means that a file changed while tar read it, as when another engine's build adds a hard link to it.
    assert tar.returncode in (0, 1)
    run("docker", "tag", digest, image)


def python_base():
    """Return an image with Python and no git, building it if necessary."""
    if chosen := os.environ.get("PYTHON_BASE"):
        return chosen
    if _exists(PYTHON):
        return PYTHON
    if os.geteuid() != 0 or not (shutil.which("debootstrap") or shutil.which("apt-get")):
        skip_or_fail("making a base image takes root and debootstrap. PYTHON_BASE=python:3.12-slim names one to pull")
    if not shutil.which("debootstrap"):
        run("apt-get", "update")
        run("apt-get", "install", "--yes", "debootstrap")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder) / "root"
        run("debootstrap", "--variant=minbase", "--include=ca-certificates,python3,python3-pip", "bookworm", root)
        shutil.rmtree(root / "var/cache/apt/archives")
        # Containers reach the package index and the hub in the way that this host does.
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        if bundle := os.environ.get("SSL_CERT_FILE"):
            shutil.copyfile(bundle, f"{root}{_CA_BUNDLE}")
            env |= dict.fromkeys(_CA_VARIABLES, _CA_BUNDLE)
        env["PATH"] = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        _import(PYTHON, [f"{name}={value}" for name, value in env.items()], f"--directory={root}", ".")
    return PYTHON


def seeded(base, vllm):
    """Return the base plus the packages and bytecode of this host's stock engine, which a build then need not fetch.

    A user's base, or one with another Python than the host's, is returned unchanged, and a build installs the lock.
    """
    excluded = ("_virtualenv*", *_UNUSED_FILES, *_LEFT_TO_THE_BUILD)
    image = f"{_SEEDED}:{environment_name('text', vllm=vllm, stock=True)}.{zlib.crc32(repr(excluded).encode()):x}"
    script = "import sys, sysconfig; print(sys.implementation.cache_tag, sysconfig.get_path('purelib'))"
    python, packages = in_image(base, "python3", "-c", script).stdout.split()
    if base != PYTHON or python != sys.implementation.cache_tag:
        return base
    if _exists(image):
        return image
    stale = run("docker", "images", f"{image.rpartition('-')[0]}-*", "--format={{.Repository}}:{{.Tag}}")
    run("docker", "rmi", *stale.stdout.split(), check=False)
    [site] = engine_python("text", vllm=vllm, stock=True).parents[1].glob("lib/python*/site-packages")
    with tempfile.TemporaryDirectory() as root:
        container = run("docker", "create", base, "true").stdout.strip()
        run("bash", "-c", 'set -o pipefail; docker export "$0" | tar --extract --directory="$1"', container, root)
        run("docker", "rm", container)
        Path(root).chmod(0o755)
        options = [f"--exclude={site.name}/{pattern}" for pattern in excluded]
        # Docker rejects an archive that has a folder twice.
        options += [f"--exclude=.{packages}", f"--transform=s,^{site.name},.{packages},"]
        members = [f"--directory={root}", ".", f"--directory={site.parent}", site.name]
        _import(image, inspect(base)["Config"]["Env"], *options, *members)
    return image


def _resolve(requirements, *options):
    command = [find_uv_bin(), "pip", "compile", "-", "--quiet", "--format=pylock.toml", *options]
    return tomllib.loads(run(*command, input="\n".join(requirements)).stdout)["packages"]


def versions_at_release(vllm, python):
    """Return the versions in upstream's image, resolved as of an hour after the release's wheel was uploaded."""
    [release] = _resolve([f"vllm=={vllm}"], "--no-deps")
    date = min(wheel["upload-time"] for wheel in release["wheels"]) + timedelta(hours=1)
    options = f"--exclude-newer={date.isoformat()}", f"--python-version={python}"
    return {each["name"]: each["version"] for each in _resolve([f"vllm=={vllm}", *_UPSTREAM_EXTRAS], *options)}


def _downgrade_command(image, vllm):
    """Return a shell command that changes each locked package in the image to upstream's version, or removes it."""
    python = in_image(image, "python3", "-c", "import platform; print(platform.python_version())").stdout.strip()
    dated = versions_at_release(vllm, python)
    locks = (current_pin().lock_file(*engine).read_text() for engine in current_pin().engines() if engine[1] == vllm)
    locked = {line.partition("==")[0] for lock in locks for line in lock.splitlines()}
    names = sorted(name for name in locked if not name.startswith(_KEEP_LOCKED_VERSION))
    absent = " ".join(name for name in names if name not in dated)
    present = " ".join(f"{name}=={dated[name]}" for name in names if name in dated)
    options = "--quiet --python=python3 --system --break-system-packages --no-cache"
    return f"uv pip uninstall {options} {absent} && uv pip install {options} --no-deps {present}"


def fake_upstream(base, vllm):
    """Build a fake of upstream's image: vLLM and its dependencies as of the release date, run as root, with no git."""
    image, parent = f"{REGISTRY}/patchbay:upstream-{vllm}", seeded(base, vllm)
    if parent == base:
        parent = f"{REGISTRY}/patchbay:lock-{vllm}"
        arguments = {"BASE": base, "VLLM_VERSION": vllm, "VLLM_FROM": "lock"}
        flags = (f"--build-arg={name}={value}" for name, value in arguments.items())
        run("docker", "build", "--file=docker/Dockerfile", *flags, "--target=upstream", "--tag", parent, ".")
    # Upstream's NCCL may be newer than the one that torch requires.
    relabel = (
        "import importlib.metadata as m, re, shutil; d = m.distribution('nvidia-nccl-cu13')._path; f = d / 'METADATA'; "
        f"f.write_text(re.sub('(?m)^Version: .*', 'Version: {NEWER_NCCL}', f.read_text())); "
        f"shutil.move(d, d.with_name('nvidia_nccl_cu13-{NEWER_NCCL}.dist-info'))"
    )
    install_uv = "python3 -m pip install --quiet --no-cache-dir --break-system-packages uv"
    steps = ["! command -v git", install_uv, _downgrade_command(parent, vllm), f'python3 -c "{relabel}"']
    derive(image, parent, f"RUN {' && '.join(steps)}", "ENV TORCH_CUDA_ARCH_LIST=7.5", 'ENTRYPOINT ["vllm", "serve"]')
    return image


def fake_valkey_image(base):
    """Build a fake of Valkey's image: the real server, with that image's user and folder."""
    image, prefix = f"{REGISTRY}/patchbay:valkey", program("valkey-server").resolve().parents[1]
    if not (prefix / "conda-meta").is_dir():
        skip_or_fail("the Valkey on the PATH cannot be copied into an image")
    dockerfile = f"""
        FROM {base}
        COPY bin/valkey-server bin/valkey-cli /opt/valkey/bin/
        COPY lib /opt/valkey/lib
        RUN useradd --system --uid 999 valkey && install -d -o valkey /data && ln -s /opt/valkey/bin/* /usr/local/bin/
    """
    run("docker", "build", "--tag", image, "--file=-", prefix, input=dockerfile)
    return image
