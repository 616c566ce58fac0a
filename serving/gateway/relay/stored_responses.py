"""Finds the key that owns a stored response and the replica that holds it, from any gateway process."""

import asyncio
import secrets
from collections import OrderedDict
from hashlib import sha256

from serving.gateway.accounts.callers import Caller
from serving.gateway.api.errors import ApiError
from serving.gateway.api.routes import RESPONSE_ID
from serving.gateway.fleet.destination import Destination
from serving.gateway.fleet.pool import Pool
from serving.gateway.wire.errors import UpstreamError

_TAG_LENGTH = 24
_MAX_REMEMBERED = 65536


def _tag(caller: Caller, stem: str) -> str:
    return sha256(f"{stem} {caller.name}".encode(errors="surrogatepass")).hexdigest()[:_TAG_LENGTH]


class ResponseOwners:
    """Ties response ids to keys. The gateway chooses each id, and ends it with a hash that covers the key's name."""

    def __init__(self) -> None:
        self._untagged: OrderedDict[str, str] = OrderedDict()

    @staticmethod
    def new_id(caller: Caller) -> str:
        stem = f"resp_{secrets.token_hex(12)}"
        return stem + _tag(caller, stem)

    def record_owner(self, caller: Caller, response_id: str) -> None:
        """Remember the owner of an untagged id. An engine other than vLLM may choose its own ids."""
        if not self.owns(caller, response_id):
            self._untagged[response_id] = caller.name
            if len(self._untagged) > _MAX_REMEMBERED:
                self._untagged.popitem(last=False)

    def owns(self, caller: Caller, response_id: str) -> bool:
        if not caller.cache_scope or self._untagged.get(response_id) == caller.name:
            return True
        return response_id[-_TAG_LENGTH:] == _tag(caller, response_id[:-_TAG_LENGTH])


def stores_responses(pool: Pool) -> bool:
    """Patchbay's engines keep a bounded store, so they need no setting."""
    setting = pool.config.stored_responses
    return any(replica.metered for replica in pool.replicas) if setting is None else setting


def owner_header_line(caller: Caller) -> bytes:
    """Names the key to its engine, which limits each key's storage. Keys in one cache group stay apart."""
    return b"x-patchbay-owner: %b\r\n" % _tag(caller, "owner").encode() if caller.cache_scope else b""


def not_found(response_id: str) -> ApiError:
    return ApiError(404, "response_not_found", f"No replica holds the response '{response_id[:200]}'.")


def not_stored(status: int) -> ApiError:
    message = (
        "Responses are not stored here, so send the whole conversation in 'input'. "
        "The operator can turn on 'stored-responses'."
    )
    return ApiError(status, "responses_not_stored", message)


def no_background() -> ApiError:
    message = "'background' is off here. The operator can turn on 'stored-responses'."
    return ApiError(400, "responses_not_stored", message)


async def _query_replica(
    pool: Pool, replica: Destination, response_id: str, timeout: float
) -> tuple[int, Pool, Destination]:
    try:
        return (await replica.get(f"/v1/responses/{response_id}", timeout)).status, pool, replica
    except UpstreamError:
        return 503, pool, replica


async def find_replica(pools: list[Pool], response_id: str, timeout: float) -> tuple[Pool, Destination]:
    """Query all healthy replicas at once, and return the first that holds the response."""
    missing = not_found(response_id)
    if not RESPONSE_ID.fullmatch(response_id):
        raise missing
    replicas = [(pool, replica) for pool in pools for replica in pool.replicas]
    queries = [asyncio.create_task(_query_replica(*each, response_id, timeout)) for each in replicas if each[1].healthy]
    misses = 0
    try:
        for finished in asyncio.as_completed(queries):
            status, pool, replica = await finished
            if status == 200:
                return pool, replica
            misses += status < 500
    finally:
        for query in queries:
            query.cancel()
    # A replica that is down has probably lost its stored responses, which means 404. One that timed out has not.
    if misses < len(queries) or not queries:
        message = "The replica that may hold this response is not responding."
        raise ApiError(503, "model_unavailable", message, retry_after=5)
    raise missing
