"""`patchbay up` with real weights on a GPU: a bare folder, and turns by sleeping. With -s it prints a swap's time."""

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
from tests.gpu.test_evaluation import GRANITE, granite, shown  # noqa: F401

pytestmark = needs_hopper

SWAPS = 50
_SECONDS_FOR_SWAPS = 240


def test_a_bare_folder_answers(granite, tmp_path):  # noqa: F811
    # Little enough memory to share the card.
    flags = ["--gpu-memory-utilization", "0.04", "--kv-cache-memory-bytes", "1G", "--max-num-seqs", "64"]
    with running_stack([*PATCHBAY, "up", granite, "--port", "{port}", "--no-spare", "--", *flags], tmp_path) as stack:
        stack.wait_for(" is ready")
        print(stack.output)
        assert f"is served as '{granite.name}' on 1 x " in stack.output
        assert "could not tell" not in stack.output
        assert "Paris" in answer(stack.url, granite.name)
        assert HOPPER_EXPERTS in stack.engine_log(granite.name).read_text()


def test_no_request_is_lost_and_answers_stay_right_over_fifty_swaps(granite, tmp_path):  # noqa: F811
    shutil.copy(granite / "reference.json", tmp_path)
    prompts = [{"ask": "What is the capital of France? Answer in one word.", "expect": "Paris"}]
    recipe = {"checkpoint": str(granite), "options": GRANITE, "gpus": {"h200": {}}, "reference": "reference.json"}
    (tmp_path / "a.yaml").write_text(json.dumps(recipe | {"known-answers": {"prompts": prompts, "confirmed": True}}))
    shutil.copy(tmp_path / "a.yaml", tmp_path / "b.yaml")
    command = [*PATCHBAY, "up", tmp_path / "a.yaml", tmp_path / "b.yaml", "--port", "{port}", "--take-turns"]
    with running_stack([*command, "--turn", "0.2"], tmp_path) as stack:
        stack.wait_for("a is ready")
        waits = [first_token_seconds(stack.url, model) for model in "bababa"][2:]
        print(f"\nFrom a request to its first token: {statistics.median(waits):.2f} s, at most {max(waits):.2f} s")

        def checks():
            return metric(stack.url, "patchbay_guard_checks_total", outcome="passed")

        def keep_asking(model):
            answers = []
            while checks() < enough:
                assert time.monotonic() < deadline, f"{enough - checks()} swaps short:\n{stack.output}"
                answers.append(answer(stack.url, model, stream=len(answers) % 2 == 0))
            return answers

        # The guard runs once after each wake.
        enough, deadline = checks() + SWAPS, time.monotonic() + _SECONDS_FOR_SWAPS
        with ThreadPoolExecutor(16) as threads:
            answers = [each for answers in threads.map(keep_asking, "ab" * 8) for each in answers]
        print(f"{len(answers)} requests over {SWAPS} swaps")
        assert [each for each in answers if "Paris" not in each] == []

        for model in "ab":
            subject = EvalTarget(
                Server(address_of(stack.url)).with_model(model), load_reference(granite / "reference.json")
            )
            evaluation = evaluate(subject)
            shown(f"{model}, after the swaps", evaluation.results)
            assert evaluation.verdict == "pass"
        assert len(re.findall("^Starting ", stack.output, re.MULTILINE)) == 2, "they slept, and were not restarted"
        assert HOPPER_EXPERTS in stack.engine_log("a").read_text()
        processes = stack.descendants()
        stack.press_ctrl_c()
        assert stack.process.wait(60) == 0
        assert survivors(processes) == []
