"""Finds or installs what the deployment tests need. Downloads are kept in Patchbay's cache folder."""

import os
import shutil
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

import pytest

from serving.engine import store

ROOT = Path(__file__).parents[2]
CACHE = store.home() / "deploy-tools"
BASE_IMAGE = "patchbay-test/python:bookworm"

# Later releases of Compose refuse conda-forge's buildx, which reports no version.
_CONDA_PACKAGES = {
    "helm": "kubernetes-helm",
    "kube-apiserver": "kubernetes-server",
    "etcd": "etcd",
    "docker-compose": "docker-compose=2.39",
    "docker-buildx": "docker-buildx",
}
_CA_BUNDLE = "/usr/local/share/host-ca-bundle.crt"
_CA_VARIABLES = ("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE")
_INHERITED = ("HF_ENDPOINT", "HF_HUB_DISABLE_XET", "HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT")


def run(*command, env=None, check=True, **options):
    """Run a command in the repository's root. `output` has both of its streams."""
    words = [str(word) for word in command]
    options = {"cwd": ROOT, "env": os.environ | (env or {}), **options}
    done = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    done.output = done.stdout + done.stderr
    assert not check or done.returncode == 0, f"{' '.join(words)[:500]} failed:\n{done.output[-6000:]}"
    return done


def eventually(condition, what, timeout=900):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.5)
    return result


def program(name):
    """The program on the PATH, else conda-forge's build of it."""
    if found := shutil.which(name):
        return Path(found)
    return _from_conda_forge(name)


def _from_conda_forge(name):
    prefix = CACHE / name
    if not (prefix / "bin" / name).exists():
        if not shutil.which("micromamba"):
            pytest.skip(f"{name} is missing, and so is micromamba, which could install it")
        run("micromamba", "create", "--quiet", "--yes", "-p", prefix, "-c", "conda-forge", _CONDA_PACKAGES[name])
    return prefix / "bin" / name


def docker_environment():
    """The variables under which `docker` has its compose and buildx plugins."""
    if not shutil.which("docker"):
        pytest.skip("Docker is not installed")
    if (info := run("docker", "info", check=False)).returncode:
        pytest.skip(f"Docker's daemon does not answer: {info.stderr.strip()[:200]}")
    if all(run("docker", plugin, "version", check=False).returncode == 0 for plugin in ("compose", "buildx")):
        return {}
    plugins = CACHE / "docker-config" / "cli-plugins"
    plugins.mkdir(parents=True, exist_ok=True)
    for name in ("docker-compose", "docker-buildx"):
        (plugins / name).unlink(missing_ok=True)
        (plugins / name).symlink_to(_from_conda_forge(name))
    return {"DOCKER_CONFIG": str(plugins.parent)}


def python_base():
    """An image with Python and no git, made here so that no registry is needed."""
    if chosen := os.environ.get("PYTHON_BASE"):
        return chosen
    if run("docker", "image", "inspect", BASE_IMAGE, check=False).returncode == 0:
        return BASE_IMAGE
    if os.geteuid() != 0 or not (shutil.which("debootstrap") or shutil.which("apt-get")):
        pytest.skip("making a base image takes root and debootstrap. PYTHON_BASE=python:3.12-slim names one to pull")
    if not shutil.which("debootstrap"):
        run("apt-get", "update")
        run("apt-get", "install", "--yes", "debootstrap")
    with tempfile.TemporaryDirectory() as folder:
        root, archive = Path(folder) / "root", Path(folder) / "root.tar"
        run("debootstrap", "--variant=minbase", "--include=ca-certificates,python3,python3-pip", "bookworm", root)
        shutil.rmtree(root / "var/cache/apt/archives")
        # Containers reach the package index and the hub in the way that this host does.
        env = {name: os.environ[name] for name in _INHERITED if name in os.environ}
        if bundle := os.environ.get("SSL_CERT_FILE"):
            shutil.copyfile(bundle, f"{root}{_CA_BUNDLE}")
            env |= dict.fromkeys(_CA_VARIABLES, _CA_BUNDLE)
        env["PATH"] = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        with tarfile.open(archive, "w") as tar:
            tar.add(root, ".")
        run("docker", "import", *(f"--change=ENV {name}={value}" for name, value in env.items()), archive, BASE_IMAGE)
    return BASE_IMAGE
