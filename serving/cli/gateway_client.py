"""The CLI's client for a running gateway's own routes, such as `/status` and `/usage`."""

import contextlib
import json
import os
from collections.abc import Set
from typing import Any

from serving.engine.http import NoResponseError, http_request
from serving.errors import PatchbayError, UsageError
from serving.evaluation.server import address_of
from serving.gateway.config.keys import KEYS_VARIABLE, cli_api_key


def query_gateway(url: str, target: str, fields: Set[str]) -> Any:
    """GET `target` and return its JSON object, which must have these fields."""
    address, headers = address_of(url), {"x-api-key": key} if (key := cli_api_key(os.environ)) else {}
    try:
        status, body = http_request(
            address.host, address.port, address.prefix + target, timeout=10, headers=headers, tls=bool(address.tls_name)
        )
    except NoResponseError as error:
        raise PatchbayError(f"No gateway answers at {address}: {error}. Start one, or name it with --url.") from None
    if status == 401:
        raise PatchbayError(f"The gateway at {address} needs a valid key. Put one first in {KEYS_VARIABLE}.")
    with contextlib.suppress(ValueError, LookupError, TypeError):
        if isinstance(report := json.loads(body), dict) and fields <= report.keys():
            return report
        if report["error"]["code"] in ("invalid_query", "admin_key_required", "store_unavailable", "unknown_route"):
            raise (UsageError if status == 400 else PatchbayError)(report["error"]["message"])
    raise PatchbayError(f"{address} is not a Patchbay gateway: {target.partition('?')[0]} answered {status}.")


def gateway_status(url: str) -> Any:
    return query_gateway(url, "/status", {"models", "config_error"})
