"""A repository on the Hugging Face hub, read by range requests."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from huggingface_hub import HfApi, errors, hf_hub_url, snapshot_download, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from serving.errors import UsageError
from serving.preflight.report import FindingError

_TIMEOUT_SECONDS = 30
_ATTEMPTS = 3
_TOKEN_ADVICE = "set HF_TOKEN to the token of an account that may read it"


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self._revision = revision
        with _explaining_failures(self.name, self._revision):
            info = HfApi().model_info(name, revision=revision, timeout=_TIMEOUT_SECONDS)
        # Every later request names the commit, so that a push in between cannot mix two versions.
        self._revision = info.sha or revision
        paths = (PurePosixPath(file.rfilename) for file in info.siblings or ())
        self.files = [str(path) for path in paths if not path.is_absolute() and ".." not in path.parts]

    def read(self, file: str, start: int, length: int) -> tuple[bytes, int]:
        for _ in range(_ATTEMPTS - 1):
            try:
                return self._read_once(file, start, length)
            except FindingError as error:
                if error.finding.kind != "network":
                    raise
        return self._read_once(file, start, length)

    def _read_once(self, file: str, start: int, length: int) -> tuple[bytes, int]:
        url = hf_hub_url(self.name, file, revision=self._revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        with (
            _explaining_failures(self.name, self._revision),
            get_session().stream("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True) as reply,
        ):
            if reply.status_code == 416 and start == 0:
                return b"", 0
            hf_raise_for_status(reply)
            # A mirror may ignore the range and send the whole file, which is then read no further than needed.
            skip = 0 if reply.status_code == 206 else start
            total = re.search(
                r"\d+$", reply.headers.get("Content-Length" if reply.status_code == 200 else "Content-Range", "")
            )
            body = bytearray()
            for chunk in reply.iter_bytes():
                body += chunk
                if len(body) >= skip + length:
                    if not total:
                        raise ConnectionError(f"the reply does not say how large {file} is")
                    break
            return bytes(body[skip : skip + length]), int(total[0]) if total else len(body)


@contextmanager
def _explaining_failures(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise UsageError(f"'{name}' is not a recipe, a folder or a hub id such as org/name.") from None
    except errors.GatedRepoError:
        remedy = f"Accept its licence on its hub page, and {_TOKEN_ADVICE}."
        raise FindingError("access", f"The repository {name} is gated.", remedy, "unknown") from None
    except errors.RevisionNotFoundError:
        message = f"The repository {name} has no revision '{revision}'."
        raise FindingError("access", message, "Correct or drop --revision.") from None
    # The hub client's HTTP library depends on its version, so its base error is taken from there.
    except (errors.HTTPError, OSError) as error:  # type: ignore[attr-defined]
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            message = f"{name} was not found on the hub (HTTP {status}): it does not exist, or it is private."
            raise FindingError("access", message, f"Correct the name, or {_TOKEN_ADVICE}.", "unknown") from None
        reason = f"HTTP {status}" if status else str(error) or type(error).__name__
        remedy = "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or name a folder that holds the checkpoint."
        raise FindingError("network", f"The hub cannot be reached: {reason}", remedy, "unknown") from None


def download(name: str, revision: str | None) -> Path:
    """The weights, settings and tokenizer, in a folder that is named for their commit."""
    with _explaining_failures(name, revision):
        wanted = ["*.safetensors", "*.json", "*.jinja", "*.txt", "*.model"]
        return Path(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns="*/*"))


def downloaded_copy(name: str, revision: str | None) -> Path | None:
    """The repository's folder in the hub client's cache, if it has weights."""
    config = try_to_load_from_cache(name, "config.json", revision=revision)
    folder = Path(config).parent if isinstance(config, str) else None
    return folder if folder and any(folder.glob("*.safetensors")) else None
