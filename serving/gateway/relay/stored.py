"""Finds the replica that holds a stored response.

An id says nothing of its owner and replies are not rewritten, so the gateway asks. That works from any process.
"""

import asyncio

from serving.gateway.api.refusals import Refusal
from serving.gateway.api.routes import RESPONSE_ID
from serving.gateway.fleet.destination import Destination
from serving.gateway.fleet.pool import Pool
from serving.gateway.wire.failures import UpstreamError


def not_stored(status: int) -> Refusal:
    message = (
        "Responses are not stored here, so send the whole conversation in 'input' and leave out 'background'. "
        "The operator can turn on 'stored-responses'."
    )
    return Refusal(status, "responses_not_stored", message)


async def _ask(pool: Pool, replica: Destination, response_id: str, timeout: float) -> tuple[int, Pool, Destination]:
    try:
        return (await replica.ask(f"/v1/responses/{response_id}", timeout)).status, pool, replica
    except UpstreamError:
        return 503, pool, replica


async def find_owner(pools: list[Pool], response_id: str, timeout: float) -> tuple[Pool, Destination]:
    missing = Refusal(404, "response_not_found", f"No replica holds the response '{response_id[:200]}'.")
    if not RESPONSE_ID.fullmatch(response_id):
        raise missing
    replicas = [(pool, replica) for pool in pools for replica in pool.replicas]
    questions = [asyncio.create_task(_ask(*each, response_id, timeout)) for each in replicas if each[1].healthy]
    denials = 0
    try:
        for answer in asyncio.as_completed(questions):
            status, pool, replica = await answer
            if status == 200:
                return pool, replica
            denials += status < 500
    finally:
        for question in questions:
            question.cancel()
    # A replica that is down has most likely lost its store. One that is only slow to answer has not.
    if denials < len(questions) or not questions:
        message = "The replica that may hold this response is not answering."
        raise Refusal(503, "model_unavailable", message, retry_after=5)
    raise missing
