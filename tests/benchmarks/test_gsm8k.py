import pytest

from benchmarks.hopper.gsm8k import last_number, table


@pytest.mark.parametrize(("text", "number"), [("3 of them cost $1,250.", 1250), ("So -0.5", -0.5), ("None.", None)])
def test_the_answer_is_the_last_number(text, number):
    assert last_number(text) == number


def test_a_difference_is_paired_so_that_equal_answers_add_no_error():
    marlin = [True, True, False, False]
    assert table({"BF16": marlin, "FP8": [True, False, False, False], "Marlin": marlin}).splitlines()[2:] == [
        "| BF16 | 2 of 4 | 50.0 ± 28.9 | +0.0 ± 0.0 |",
        "| FP8 | 1 of 4 | 25.0 ± 25.0 | -25.0 ± 25.0 |",
        "| Marlin | 2 of 4 | 50.0 ± 28.9 |  |",
    ]
