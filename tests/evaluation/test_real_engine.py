"""`patchbay eval` on the demo's real engine, healthy and with injected faults."""

import json

import pytest

from serving.catalog.recipes import load_recipe
from serving.catalog.references import load_reference
from serving.evaluation.checks import EvalTarget
from serving.evaluation.runner import CHECKS
from serving.evaluation.server import Server, address_of
from serving.evaluation.tasks import run_tasks
from testkit.terminal import patchbay
from tests.released.surface import RELEASES, fields

pytestmark = pytest.mark.slow

REFERENCE = load_recipe("demo").reference


@pytest.fixture
def engine(demo_engines):
    return demo_engines(1)[0].ready()


@pytest.mark.move
def test_a_healthy_engine_passes(engine, tmp_path):
    done = patchbay("eval", "demo", "--url", f"{engine.url}/v1", "--json", "--html", tmp_path / "page.html")
    report = json.loads(done.stdout)
    assert (done.returncode, report["verdict"]) == (0, "pass"), done.stdout
    parts = {part["name"]: part for part in report["parts"]}
    assert [name for name, part in parts.items() if part["outcome"] == "absent"] == [
        "image",
        "sound",
        "speech",
        "draft",
    ]
    assert "from the prefix cache" in parts["long"]["summary"]
    assert parts["texts"]["measures"][0]["value"] < 0.001, "in float32, vLLM and Transformers agree"
    assert (tmp_path / "page.html").read_text().count("<polyline") == 2
    for release in RELEASES:
        released = json.loads((release / "report.json").read_text()).get("eval", {})
        assert set(fields(released)) - set(fields(report)) == set()


@pytest.mark.parametrize(
    ("fault", "part", "exceeded"),
    [
        ("weak_layer 15 0.5", "texts", "mean error"),
        ("weak_experts 0.9", "texts", "mean error"),
        ("rotary_base 10000", "texts", "mean error"),
        ("short_window 1024", "long", "mean error"),
        ("weak_decoding 0.8 32", "decoding", "mean error at 64 streams"),
    ],
)
def test_an_injected_fault_fails_its_check(engine, fault, part, exceeded):
    with engine.with_fault(fault):
        result = CHECKS[part].run(EvalTarget(Server(address_of(engine.url), model="demo"), load_reference(REFERENCE)))
    assert result.outcome == "fail"
    assert next(measure.name for measure in result.measures if not measure.passed) == exceeded


@pytest.mark.parametrize("shift", [1, 10**6], ids=["other words", "a larger vocabulary"])
def test_a_reference_for_another_tokenizer_gives_a_one_line_error(engine, tmp_path, shift):
    other = json.loads(REFERENCE.read_text()) | {"checkpoint": "org/other"}
    other["texts"][0]["ids"] = [token + shift for token in other["texts"][0]["ids"]]
    (tmp_path / "other.json").write_text(json.dumps(other))
    done = patchbay("eval", "--url", engine.url, "--reference", tmp_path / "other.json")
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (3, "")
    assert "is for 'org/other', and 'demo' has another tokenizer" in line


def test_a_task_is_scored_by_lm_eval(engine, tmp_path):
    rows = [{"country": "France", "city": city} for city in ("Paris", "Paris", "Lyon")]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    task = {"task": "capitals", "dataset_path": "json", "test_split": "train", "output_type": "generate_until"}
    task |= {"dataset_kwargs": {"data_files": str(tmp_path / "rows.json")}, "generation_kwargs": {"max_gen_toks": 10}}
    task |= {
        "doc_to_text": "What is the capital of {{country}}?",
        "doc_to_target": "The capital of France is {{city}}.",
    }
    (tmp_path / "task.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "exact_match"}]}))
    [score] = run_tasks(Server(address_of(engine.url), model="demo"), [str(tmp_path / "task.yaml")], None)
    assert str(score) == "capitals, exact_match: 0.667 (0.013 to 1.000) on 3 samples, 0 truncated"


def test_an_unknown_model_gives_a_one_line_error(engine):
    done = patchbay("eval", "--url", engine.url, "--model", "dem0")
    [line] = done.stderr.splitlines()
    assert done.returncode == 3
    assert "'dem0' is not usable" in line and "It serves 'demo'" in line
