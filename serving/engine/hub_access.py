"""`python hub_access.py CHECKPOINT REVISION` prints why an engine with these variables could not get the checkpoint.

A hub that cannot be reached prints nothing. That is left to vLLM, which retries.
"""

import sys

from huggingface_hub import constants, errors, get_token, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

_SECONDS = 5
# Transformers' and Mistral's.
_CONFIGS = ("config.json", "params.json")


def access_problem(checkpoint: str, revision: str) -> str:
    # With a download in the cache, vLLM carries on without the hub.
    if any(isinstance(try_to_load_from_cache(checkpoint, name, revision=revision), str) for name in _CONFIGS):
        return ""
    if constants.HF_HUB_OFFLINE:
        named = checkpoint if revision == "main" else f"Revision '{revision}' of {checkpoint}"
        return (
            f"{named} is not in {constants.HF_HUB_CACHE}, and HF_HUB_OFFLINE is set. "
            "Name a folder of weights with --checkpoint, or a hub cache that has them with HF_HUB_CACHE."
        )
    remedy = (
        "check that HF_TOKEN belongs to that account and may read it" if get_token() else "set HF_TOKEN to its token"
    )
    url = hf_hub_url(checkpoint, _CONFIGS[0], revision=revision)
    try:
        # A redirect already says that access is granted.
        hf_raise_for_status(
            get_session().head(url, headers=build_hf_headers(), timeout=_SECONDS, follow_redirects=False)
        )
    except errors.GatedRepoError:
        return f"{checkpoint} is gated. Accept its licence on its page with an account, and {remedy}."
    except errors.RevisionNotFoundError:
        return f"{checkpoint} has no revision '{revision}'."
    except errors.HfHubHTTPError as error:
        # The hub hides from a stranger whether a repository exists.
        if isinstance(error, errors.RepositoryNotFoundError) or error.response.status_code == 401:
            return f"{constants.ENDPOINT} shows no checkpoint {checkpoint}. If it is private to an account, {remedy}."
    return ""


if __name__ == "__main__":
    print(access_problem(*sys.argv[1:]), end="")
