"""Engines fetch no URL unless the operator lists its domain. The only server here is this test's own."""

import asyncio
import base64
import json
import os
import subprocess

import pytest

from serving.catalog.gpus import find_gpu
from serving.catalog.plan import plan_launch
from serving.catalog.recipes import load_recipe
from tests.gateway.fake_engine import responds

pytestmark = pytest.mark.slow

PIXEL = b"P6 1 1 255\n\x00\x00\x00"


async def test_only_data_urls_and_listed_domains_load(engine, patched_omni_python, tmp_path, pytestconfig):
    own = tmp_path / "own.yaml"
    own.write_text("checkpoint: org/own\ngpus: {cpu: {}}\noptions: {allowed-media-domains: [127.0.0.1]}")
    plans = {
        "demo": plan_launch(load_recipe("demo"), find_gpu("cpu")),
        "omni": plan_launch(load_recipe("qwen3-omni"), find_gpu("h200")),
        "listed": plan_launch(load_recipe(str(own)), find_gpu("cpu")),
    }
    assert {plan.env["VLLM_MEDIA_URL_ALLOW_REDIRECTS"] for plan in plans.values()} == {"0"}
    fetched, cases = [], {}

    def page(response):
        async def serve(request):
            fetched.append(request.path)
            return await response(request)

        return serve

    (tmp_path / "pixel.ppm").write_bytes(PIXEL)
    for name, plan in plans.items():
        engine.pages[f"/{name}/image"] = engine.pages[f"/{name}/elsewhere"] = page(responds(200, PIXEL))
        engine.pages[f"/{name}/redirect"] = page(responds(302, b"", location=f"/{name}/elsewhere"))
        data = f"data:image/x-portable-pixmap;base64,{base64.b64encode(PIXEL).decode()}"
        urls = [data, f"{engine.url}/{name}/image", f"{engine.url}/{name}/redirect", (tmp_path / "pixel.ppm").as_uri()]
        cases[name] = {"arguments": plan.arguments, "urls": urls}

    result = await asyncio.to_thread(
        subprocess.run,
        [patched_omni_python, "-m", "tests.gateway.fetch_in_engine"],
        input=json.dumps(cases),
        env=os.environ | dict(plans["demo"].env) | {"no_proxy": "127.0.0.1"},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr[-3000:]
    only_data = [True, False, False, False]
    outcomes = json.loads(result.stdout.splitlines()[-1])
    assert outcomes == {"demo": only_data, "omni": only_data, "listed": [True, True, False, False]}
    assert fetched == ["/listed/image", "/listed/redirect"]
