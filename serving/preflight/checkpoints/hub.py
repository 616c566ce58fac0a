"""Reads a Hugging Face hub repository with HTTP range requests."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from huggingface_hub import HfApi, errors, get_token, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    get_session,
    hf_raise_for_status,
    parse_ratelimit_headers,
)

from serving.engine.checkpoints.revisions import known_commit
from serving.engine.hub_access import explain_access_error
from serving.errors import UsageError
from serving.preflight.checkpoints.hub_cache import HubCache, RepoListing
from serving.preflight.report import FindingError

T = TypeVar("T")

_TIMEOUT_SECONDS = 30
_MAX_ATTEMPTS = 4
_BACKOFF_SECONDS = 0.1
# The hub's rate limit window is five minutes. The hub client's own retries would wait without a bound.
_MAX_WAIT_SECONDS = 310


class _RateLimitError(FindingError):
    def __init__(self, seconds: float | None) -> None:
        wait = f", and asks for a wait of {seconds:.0f} s" if seconds else ""
        advice = (
            "Try again later. The limit is that of HF_TOKEN's account."
            if get_token()
            else "Set HF_TOKEN, since an account has a higher limit than an IP address, or try again later."
        )
        super().__init__("network", f"The hub is limiting requests (HTTP 429){wait}.", advice, "unknown")
        self.seconds = seconds


class Repository:
    """A hub repository, at its pinned commit if it has one.

    With `offline`, the file listing comes from the cache of earlier checks. `progress` is called before each rate limit
    wait.
    """

    def __init__(
        self, name: str, revision: str | None, *, offline: bool = False, progress: Callable[[str], None] | None = None
    ) -> None:
        self.name = name
        revision = known_commit(name, revision) or revision
        self._revision, self._progress = revision, progress
        self._cache = HubCache(name)
        self._resume_at, self._deadline = 0.0, time.monotonic() + _MAX_WAIT_SECONDS
        cached = self._cache.listing(revision)
        listing = cached if cached and (offline or cached.commit == revision) else self._with_retries(self._list)
        # Every later request names the commit, so that a push in between cannot mix two versions.
        self.commit, self._revision = listing.commit, listing.commit or revision
        paths = map(PurePosixPath, listing.files)
        self.files = [str(path) for path in paths if not path.is_absolute() and ".." not in path.parts]

    def _list(self) -> RepoListing:
        with _errors_as_findings(self.name, self._revision):
            info = HfApi().model_info(self.name, revision=self._revision, timeout=_TIMEOUT_SECONDS)
        listing = RepoListing(info.sha, [file.rfilename for file in info.siblings or ()])
        self._cache.save_listing(self._revision, listing)
        return listing

    def read(self, file: str, start: int, length: int) -> tuple[bytes, int]:
        """Returns the requested bytes and the size of the whole file."""

        def fetch() -> tuple[bytes, int]:
            return self._with_retries(lambda: self._read_once(file, start, length))

        return self._cache.byte_range((self.commit, file, start, length), fetch) if self.commit else fetch()

    def _with_retries(self, request: Callable[[], T]) -> T:
        attempt = 0
        while True:
            attempt += 1
            # All threads back off when one of them is rate limited.
            time.sleep(max(0, self._resume_at - time.monotonic()))
            try:
                return request()
            except _RateLimitError as error:
                seconds = attempt if error.seconds is None else error.seconds
                now = time.monotonic()
                if attempt == _MAX_ATTEMPTS or now + seconds > self._deadline:
                    raise
                if self._progress and self._resume_at <= now:
                    self._progress(f"The hub is limiting requests. Waiting {seconds:.0f} s. HF_TOKEN raises the limit.")
                self._resume_at = max(self._resume_at, now + seconds)
            except FindingError as error:
                if attempt == _MAX_ATTEMPTS or error.finding.kind != "network":
                    raise
                time.sleep(_BACKOFF_SECONDS * attempt)

    def _read_once(self, file: str, start: int, length: int) -> tuple[bytes, int]:
        url = hf_hub_url(self.name, file, revision=self._revision)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
        with (
            _errors_as_findings(self.name, self._revision),
            get_session().stream(
                "GET", url, headers=headers, timeout=_TIMEOUT_SECONDS, follow_redirects=True
            ) as response,
        ):
            if response.status_code == 416 and start == 0:
                return b"", 0
            hf_raise_for_status(response)
            # A mirror may ignore Range and send the whole file. Stop reading once the range has arrived.
            skip = 0 if response.status_code == 206 else start
            total = re.search(
                r"\d+$", response.headers.get("Content-Length" if response.status_code == 200 else "Content-Range", "")
            )
            body = bytearray()
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) >= skip + length:
                    if not total:
                        raise ConnectionError(f"the response does not give the size of {file}")
                    break
            return bytes(body[skip : skip + length]), int(total[0]) if total else len(body)


@contextmanager
def _errors_as_findings(name: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise UsageError(f"'{name}' is not a recipe, a folder or a hub id such as org/name.") from None
    except errors.RevisionNotFoundError as error:
        raise FindingError("access", *explain_access_error(error, name, revision)) from None
    # The hub client's HTTP library varies by version, so use the base error that it re-exports.
    except (errors.HTTPError, OSError) as error:  # type: ignore[attr-defined]
        response: Any = getattr(error, "response", None)
        status = getattr(response, "status_code", None)
        if status == 429:
            raise _RateLimitError(_retry_after(response.headers)) from None
        if status in (401, 403, 404):
            raise FindingError("access", *explain_access_error(error, name, revision), "unknown") from None
        reason = f"HTTP {status}" if status else str(error) or type(error).__name__
        remedy = "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or name a folder that holds the checkpoint."
        raise FindingError("network", f"The hub cannot be reached: {reason}", remedy, "unknown") from None


def _retry_after(headers: Any) -> float | None:
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return float(after)
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(after).timestamp() - time.time())
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds + 1 if limit and not limit.remaining else None


def downloaded_copy(name: str, revision: str | None) -> Path | None:
    """Returns the repository's snapshot folder in the hub cache, or None if it has no weights."""
    config = try_to_load_from_cache(name, "config.json", revision=known_commit(name, revision) or revision)
    folder = Path(config).parent if isinstance(config, str) else None
    return folder if folder and any(folder.glob("*.safetensors")) else None
