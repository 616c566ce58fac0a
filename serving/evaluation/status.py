"""Asks a running gateway how its models and replicas are."""

import contextlib
import json
import os
from typing import Any

from serving.engine.asking import NoAnswerError, ask
from serving.errors import PatchbayError
from serving.evaluation.server import address_of
from serving.gateway.config.keys import KEYS_VARIABLE, own_key


def gateway_status(url: str) -> Any:
    address = address_of(url)
    path, headers = f"{address.prefix}/status", {"x-api-key": key} if (key := own_key(os.environ)) else {}
    try:
        status, body = ask(address.host, address.port, path, timeout=10, headers=headers, tls=bool(address.tls_name))
    except NoAnswerError as error:
        raise PatchbayError(f"No gateway answers at {address}: {error}. Start one, or name it with --url.") from None
    if status == 401:
        raise PatchbayError(f"The gateway at {address} needs a valid key. Put one first in {KEYS_VARIABLE}.")
    with contextlib.suppress(ValueError):
        if isinstance(report := json.loads(body), dict) and {"models", "config_error"} <= report.keys():
            return report
    raise PatchbayError(f"{address} is not a Patchbay gateway: /status answered {status}.")
