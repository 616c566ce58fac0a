import difflib

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from serving.errors import PatchError
from serving.patching.diffs import ConflictError, parse_diff

FILES = st.lists(st.sampled_from(["a\n", "b\n", "\n", "-- a/x\n", "@@ c\n", "\x0c\n", "d\r\n"]), max_size=40)


def diff_of(before, after):
    return parse_diff("".join(difflib.unified_diff(before, after, "a/f.py", "b/f.py")))[0]


@settings(deadline=None)
@given(FILES, FILES)
def test_any_diff_applies_and_reverses(before, after):
    assume(before != after)
    diff = diff_of(before, after)
    assert diff.apply("".join(before)) == "".join(after)
    assert diff.reversed().apply("".join(after)) == "".join(before)


def test_a_hunk_may_move_only_to_a_single_match():
    diff = diff_of(["a\n", "b\n"], ["a\n", "c\n"])
    assert diff.apply("new\na\nb\n") == "new\na\nc\n"
    with pytest.raises(ConflictError, match="several places"):
        diff.apply("new\na\nb\na\nb\n")


def test_a_missing_final_newline_is_kept():
    (diff,) = parse_diff("--- a/f\n+++ b/f\n@@ -1 +1 @@\n-a\n\\ No newline at end of file\n+b\n")
    assert diff.apply("a") == "b\n"
    assert diff.reversed().apply("b\n") == "a"


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("--- a/../f\n+++ b/../f\n@@ -1 +1 @@\n-a\n+b\n", "outside the package"),
        ("--- a/f\n+++ b/f\n@@ -1,3 +1,3 @@\n-a\n+b\n", "does not have the lines"),
        ("--- a/f\n+++ b/f\n@@ -1 +1 @@\n-a\n+b\n+c\n", "expected a changed or added file"),
        ("--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n", "expected a changed or added file"),
    ],
)
def test_a_malformed_diff_is_rejected(text, problem):
    with pytest.raises(PatchError, match=problem):
        parse_diff(text)
