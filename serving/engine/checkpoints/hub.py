"""Hub settings for one engine. A recipe's variables and flags can set another endpoint, token or cache."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import HfApi, constants, errors
from huggingface_hub.file_download import repo_folder_name

from serving.catalog.plan import LaunchPlan
from serving.engine.hub_access import access_problem
from serving.errors import EngineError

# The hub client's HTTP library depends on its version, so its base error is taken from there.
HUB_ERRORS = (errors.HTTPError, OSError, ValueError)  # type: ignore[attr-defined]

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def is_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not Path(name).exists()


def is_on(value: str | None) -> bool:
    return (value or "").strip().upper() in constants.ENV_VARS_TRUE_VALUES


@dataclass(frozen=True)
class Hub:
    api: HfApi = field(default_factory=HfApi)
    cache: Path = field(default_factory=lambda: Path(constants.HF_HUB_CACHE))
    offline: bool = field(default_factory=lambda: constants.HF_HUB_OFFLINE)

    @classmethod
    def of(cls, plan: LaunchPlan) -> "Hub":
        env = plan.env
        cache = env.get("HF_HUB_CACHE") or (env.get("HF_HOME") and Path(env["HF_HOME"], "hub"))
        return cls(
            HfApi(endpoint=env.get("HF_ENDPOINT"), token=plan.option("hf-token") or env.get("HF_TOKEN")),
            Path(cache or constants.HF_HUB_CACHE).expanduser(),
            constants.HF_HUB_OFFLINE or is_on(env.get("HF_HUB_OFFLINE")),
        )

    def folder(self, repository: str) -> Path:
        """Return the repository's folder in the cache. Raises HFValidationError for an invalid id."""
        return self.cache.absolute() / repo_folder_name(repo_id=repository, repo_type="model")

    def snapshot(self, repository: str, commit: str) -> Path:
        with explaining_failures(repository, commit):
            return self.folder(repository) / "snapshots" / commit

    def file(self, repository: str, revision: str | None, name: str) -> Path:
        return Path(
            self.api.hf_hub_download(
                repository, name, revision=revision, cache_dir=self.cache, local_files_only=self.offline
            )
        )


@contextmanager
def explaining_failures(repository: str, revision: str | None, advice: str = "") -> Iterator[None]:
    """Convert the hub client's errors to an EngineError that says what to do."""
    try:
        yield
    except HUB_ERRORS as error:
        reason = f"{repository} cannot be fetched: {' '.join(str(error).split()).rstrip('.')}.{advice}"
        with suppress(*HUB_ERRORS):
            reason = access_problem(repository, revision or "main") or reason
        raise EngineError(reason) from None
