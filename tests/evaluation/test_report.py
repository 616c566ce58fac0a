"""`patchbay report` on the real engine."""

import json

import pytest

from testkit.terminal import patchbay
from tests.released.surface import RELEASES, fields

SECRET = "hf_not_a_real_token"


def report(folder, *arguments):
    done = patchbay("report", "--probe=head-prefix", *arguments, cwd=folder, env={"SOME_TOKEN": SECRET})
    (path,) = folder.glob("patchbay-report-*.json")
    assert path.name in done.stdout
    assert SECRET not in path.read_text()
    return done.returncode, json.loads(path.read_text())


@pytest.mark.slow
def test_a_wrong_answer_fails_the_report_and_every_step_is_recorded(tmp_path):
    prompts = [{"ask": "What is the capital of France?", "expect": city} for city in ("Paris", "Lyon")]
    recipe = {"checkpoint": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpus": {"cpu": {}}}
    recipe |= {"options": {"max-model-len": 512}, "known-answers": {"prompts": prompts}}
    (tmp_path / "mine.yaml").write_text(json.dumps(recipe))
    status, written = report(tmp_path, "mine.yaml", "--", "--served-model-name", "mine", SECRET)

    assert (status, written["verdict"]) == (1, "fail")
    assert [answer["outcome"] for answer in written["answers"]] == ["passed", "wrong"]
    assert written["check"]["verdict"] == "pass"
    parts = {part["name"]: part["outcome"] for part in written["eval"]["parts"]}
    assert (written["eval"]["verdict"], parts["texts"], parts["decoding"]) == ("unknown", "unknown", "pass")
    assert [probe["verdict"] for probe in written["verify"]["probes"]] == ["absent"]
    assert "(hidden)" in written["command"]
    assert any("Application startup complete" in line for line in written["log"])
    # The report includes the JSON of `check` and `verify`. That of `eval` is complete only with a reference.
    for release in RELEASES:
        released = json.loads((release / "report.json").read_text()) | {"environment": {}, "eval": {}}
        assert set(fields(released)) - set(fields(written)) == set()


@pytest.mark.slow
def test_an_engine_that_does_not_start_is_reported_with_its_cause(tmp_path):
    status, written = report(tmp_path, "demo", "--", "--max-model-len", "99999")
    assert (status, written["check"]["verdict"]) == (1, "fail")
    assert "99999" in written["failure"]
    assert "answers" not in written


def test_an_unwritable_output_file_is_rejected_immediately(tmp_path):
    done = patchbay("report", "demo", "--output", tmp_path / "absent" / "report.json", timeout=60)
    assert done.returncode == 2
    assert "Cannot write" in done.stderr
