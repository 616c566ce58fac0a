"""The example request that `patchbay up` prints when a model is ready."""

import json
import os
import re
import shlex


def curl_line(url: str, model: str) -> str:
    body = {"model": model, "messages": [{"role": "user", "content": "What is the capital of France?"}]}
    words = ["curl", f"{url}/v1/chat/completions", "-H", "Content-Type: application/json"]
    line = shlex.join([*words, "-d", json.dumps(body)])
    key = _key_expression()
    return f'{line} -H "Authorization: Bearer {key}"' if key else line


def _key_expression() -> str | None:
    """Return shell text that expands to the first API key, so that the key itself is never printed."""
    keys = os.environ.get("PATCHBAY_API_KEYS", "")
    if re.fullmatch(r"[^\s#]\S*", keys.partition(",")[0]):
        return "${PATCHBAY_API_KEYS%%,*}"
    if keys.replace(",", "").strip():  # With spaces, line breaks or comments.
        return "$(printenv PATCHBAY_API_KEYS | grep -v '^[[:space:]]*#' | grep -Eo '[^,[:space:]]+' | head -1)"
    # A keys file may hold only hashes.
    return "YOUR_KEY" if os.environ.get("PATCHBAY_API_KEYS_FILE") else None
