"""`patchbay up` with real weights on a GPU: a folder with no recipe, and swaps in sleep mode. -s prints their TTFT."""

import json
import re
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from serving.catalog.references import load_reference
from serving.evaluation.checks import EvalTarget
from serving.evaluation.runner import evaluate
from serving.evaluation.server import Server, address_of
from testkit.client import answer, first_token_seconds, metric
from testkit.engines.random_stack import HOPPER_EXPERTS, needs_hopper
from testkit.terminal import PATCHBAY, running_stack, survivors
from tests.gpu.test_evaluation import GRANITE, granite, print_results  # noqa: F401

pytestmark = needs_hopper

SWAPS = 50
_TIMEOUT_SECONDS = 240


def test_a_folder_with_no_recipe_is_served(granite, tmp_path):  # noqa: F811
    # Little enough memory to share the GPU.
    flags = ["--gpu-memory-utilization", "0.04", "--kv-cache-memory-bytes", "1G", "--max-num-seqs", "64"]
    with running_stack([*PATCHBAY, "up", granite, "--port", "{port}", "--no-spare", "--", *flags], tmp_path) as stack:
        stack.wait_for(" is ready")
        print(stack.output)
        assert f"is served as '{granite.name}' on 1 x " in stack.output
        assert "could not tell" not in stack.output
        assert "Paris" in answer(stack.url, granite.name)
        assert HOPPER_EXPERTS in stack.engine_log(granite.name).read_text()


def test_no_request_is_lost_and_answers_stay_correct_over_fifty_swaps(granite, tmp_path):  # noqa: F811
    shutil.copy(granite / "reference.json", tmp_path)
    prompts = [{"ask": "What is the capital of France? Answer in one word.", "expect": "Paris"}]
    recipe = {"checkpoint": str(granite), "options": GRANITE, "gpus": {"h200": {}}, "reference": "reference.json"}
    (tmp_path / "a.yaml").write_text(json.dumps(recipe | {"known-answers": {"prompts": prompts, "confirmed": True}}))
    shutil.copy(tmp_path / "a.yaml", tmp_path / "b.yaml")
    command = [*PATCHBAY, "up", tmp_path / "a.yaml", tmp_path / "b.yaml", "--port", "{port}", "--take-turns"]
    with running_stack([*command, "--turn", "0.2"], tmp_path) as stack:
        stack.wait_for("a is ready")
        ttfts = [first_token_seconds(stack.url, model) for model in "bababa"][2:]
        print(f"\nTTFT with a swap: median {statistics.median(ttfts):.2f} s, at most {max(ttfts):.2f} s")

        def checks():
            return metric(stack.url, "patchbay_guard_checks_total", outcome="passed")

        def keep_asking(model):
            answers = []
            while checks() < wanted_checks:
                assert time.monotonic() < deadline, f"{wanted_checks - checks()} swaps short:\n{stack.output}"
                answers.append(answer(stack.url, model, stream=len(answers) % 2 == 0))
            return answers

        # The guard runs once after each wake.
        wanted_checks, deadline = checks() + SWAPS, time.monotonic() + _TIMEOUT_SECONDS
        with ThreadPoolExecutor(16) as threads:
            answers = [each for answers in threads.map(keep_asking, "ab" * 8) for each in answers]
        print(f"{len(answers)} requests over {SWAPS} swaps")
        assert [each for each in answers if "Paris" not in each] == []

        for model in "ab":
            target = EvalTarget(
                Server(address_of(stack.url)).with_model(model), load_reference(granite / "reference.json")
            )
            evaluation = evaluate(target)
            print_results(f"{model}, after the swaps", evaluation.results)
            assert evaluation.verdict == "pass"
        assert len(re.findall("^Starting ", stack.output, re.MULTILINE)) == 2, "the engines must sleep, not restart"
        assert HOPPER_EXPERTS in stack.engine_log("a").read_text()
        processes = stack.descendants()
        stack.press_ctrl_c()
        assert stack.process.wait(60) == 0
        assert survivors(processes) == []
