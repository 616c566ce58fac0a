"""`python hub_access.py CHECKPOINT REVISION` prints why an engine with this environment cannot get the checkpoint.

It prints nothing if the hub is unreachable. That is left to vLLM, which retries.
"""

import sys

from huggingface_hub import constants, errors, get_token, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

_TIMEOUT_SECONDS = 5
# The config file names of Transformers and Mistral.
_CONFIGS = ("config.json", "params.json")
_ACCESS_ERRORS = (errors.GatedRepoError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError)


def explain_access_error(error: Exception, checkpoint: str, revision: str | None) -> tuple[str, str]:
    """Return the reason that the hub denied access to the checkpoint, and the remedy."""
    token = "check that HF_TOKEN is that of" if get_token() else "set HF_TOKEN to the token of"
    advice = f"{token} an account that may read it"
    if isinstance(error, errors.GatedRepoError):
        return f"{checkpoint} is gated.", f"Accept its licence on its hub page, and {advice}."
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"{checkpoint} has no revision '{revision}'.",
            "Correct or drop --revision, or run `patchbay pull --update`.",
        )
    # The hub does not tell an unauthorized user whether a repository exists.
    reason = f"{checkpoint} was not found on the hub at {constants.ENDPOINT}: it does not exist, or it is private."
    return reason, f"Correct the name, or {advice}."


def access_problem(checkpoint: str, revision: str) -> str:
    # vLLM starts without the hub if the checkpoint is in the cache.
    if any(isinstance(try_to_load_from_cache(checkpoint, name, revision=revision), str) for name in _CONFIGS):
        return ""
    if constants.HF_HUB_OFFLINE:
        named = checkpoint if revision == "main" else f"Revision '{revision}' of {checkpoint}"
        return (
            f"{named} is not in {constants.HF_HUB_CACHE}, and HF_HUB_OFFLINE is set. "
            "Name a folder of weights with --checkpoint, or a hub cache that has them with HF_HUB_CACHE."
        )
    url = hf_hub_url(checkpoint, _CONFIGS[0], revision=revision)
    try:
        # A redirect already means that access is granted.
        hf_raise_for_status(
            get_session().head(url, headers=build_hf_headers(), timeout=_TIMEOUT_SECONDS, follow_redirects=False)
        )
    except errors.HfHubHTTPError as error:
        # Any other 404 may mean only that the config has another name.
        if isinstance(error, _ACCESS_ERRORS) or error.response.status_code == 401:
            return " ".join(explain_access_error(error, checkpoint, revision))
    return ""


if __name__ == "__main__":
    print(access_problem(*sys.argv[1:]), end="")
