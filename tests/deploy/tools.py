"""Finds or installs what the deployment tests need. Downloads are kept in Patchbay's cache folder."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from serving.catalog.paths import home
from testkit.tools import skip_or_fail

ROOT = Path(__file__).parents[2]
CACHE = home() / "deploy-tools"

# Later releases of Compose reject conda-forge's buildx, which reports no version.
_CONDA_PACKAGES = {
    "helm": "kubernetes-helm",
    "kube-apiserver": "kubernetes-server",
    "etcd": "etcd",
    "valkey-server": "valkey-server",
    "docker-compose": "docker-compose=2.39",
    "docker-buildx": "docker-buildx",
}
# conda-forge's Prometheus has no promtool.
_DEBIAN_PACKAGES = {"prometheus": "prometheus", "promtool": "prometheus"}


def run(*command, env=None, check=True, **options):
    """Run a command in the repository's root. `output` has both of its streams."""
    words = [str(word) for word in command]
    options = {"cwd": ROOT, "env": os.environ | (env or {}), **options}
    done = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    done.output = done.stdout + done.stderr
    assert not check or done.returncode == 0, f"{' '.join(words)[:500]} failed:\n{done.output[-6000:]}"
    return done


@contextlib.contextmanager
def background(command, log):
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            yield process
        finally:
            process.kill()


def program(name):
    """Return the program's path: from PATH, or else conda-forge's or Debian's build of it."""
    if found := shutil.which(name):
        return Path(found)
    if name == "kube-scheduler":
        return _from_conda_forge("kube-apiserver").with_name(name)
    return _from_debian(name) if name in _DEBIAN_PACKAGES else _from_conda_forge(name)


def _from_debian(name):
    """Unpack the package without installing it, since installing would start a service."""
    prefix = CACHE / _DEBIAN_PACKAGES[name]
    if not (prefix / "usr/bin" / name).exists():
        if not shutil.which("apt-get"):
            skip_or_fail(f"{name} is missing, and so is apt-get, which could fetch it")
        prefix.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as folder:
            if run("apt-get", "download", prefix.name, cwd=folder, check=False).returncode:
                run("apt-get", "update")
                run("apt-get", "download", prefix.name, cwd=folder)
            run("dpkg-deb", "--extract", *Path(folder).glob("*.deb"), prefix)
    return prefix / "usr/bin" / name


def _from_conda_forge(name):
    prefix = CACHE / name
    if not (prefix / "bin" / name).exists():
        if not shutil.which("micromamba"):
            skip_or_fail(f"{name} is missing, and so is micromamba, which could install it")
        run("micromamba", "create", "--quiet", "--yes", "-p", prefix, "-c", "conda-forge", _CONDA_PACKAGES[name])
    return prefix / "bin" / name


def docker_environment():
    """Return the environment variables that give `docker` its compose and buildx plugins."""
    if not shutil.which("docker"):
        skip_or_fail("Docker is not installed")
    if (info := run("docker", "info", check=False)).returncode:
        skip_or_fail(f"Docker's daemon does not answer: {info.stderr.strip()[:200]}")
    if all(run("docker", plugin, "version", check=False).returncode == 0 for plugin in ("compose", "buildx")):
        return {}
    plugins = CACHE / "docker-config" / "cli-plugins"
    plugins.mkdir(parents=True, exist_ok=True)
    for name in ("docker-compose", "docker-buildx"):
        (plugins / name).unlink(missing_ok=True)
        (plugins / name).symlink_to(_from_conda_forge(name))
    return {"DOCKER_CONFIG": str(plugins.parent)}
