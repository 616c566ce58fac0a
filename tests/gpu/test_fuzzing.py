"""Fuzzes an engine through the gateway on a GPU, which has a different sampler from the CPU."""

from testkit.checkpoints import random_models
from testkit.engines.random_stack import SMALL, needs_hopper, serving_random_weights
from tests.requests import fuzz

pytestmark = needs_hopper


async def test_no_fuzzed_request_gets_an_internal_error(tmp_path):
    with serving_random_weights("gemma-4", random_models.gemma(tmp_path, layers=6), *SMALL) as served:
        url = str(served.client.base_url).removesuffix("/v1/")
        results = await fuzz.run(url, "gemma-4", fuzz.read_schemas(str(served.log)), range(1000), 1, concurrency=48)
    print(results)
    assert (results.failures, results.alive) == ([], True)
    assert all(results.counts[route, "200"] > 20 for route in fuzz.ROUTES)
