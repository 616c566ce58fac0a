import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [("tests", "benchmarks"), ("benchmarks", "tests"), ("testkit", "tests|benchmarks")],
)
def test_only_the_testkit_is_shared(folder, forbidden):
    sources = set(ROOT.glob(f"{folder}/**/*.py")) - set(ROOT.glob("tests/benchmarks/*.py"))
    use = re.compile(rf"""(^\s*(from|import) |["'])({forbidden})(\.\w| import)""", re.MULTILINE)
    assert sources
    assert [str(source.relative_to(ROOT)) for source in sources if use.search(source.read_text())] == []
