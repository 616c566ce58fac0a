from pathlib import Path

from benchmarks.hopper import report

ROOT = Path(__file__).parents[2]


def test_the_performance_page_and_its_plot_show_the_records():
    stale = [path.name for path, text in report.documents().items() if path.read_text() != text]
    assert not stale, "Run python -m benchmarks.hopper.report"


def test_the_readme_gives_the_recorded_speed():
    _, engines = report.records()
    readme = (ROOT / "README.md").read_text()
    for model in {row["model"] for row in engines}:
        one, *others = report.ratios(engines, model)
        assert f"| {one:.2f} times the throughput on one stream, {min(others):.2f} to {max(others):.2f} on" in readme
