from benchmarks.stack.logprobs import Scores, difference


def test_decode_is_compared_only_while_the_tokens_are_the_same():
    one = Scores([-1.0, -2.0], [-1.0, -1.0, -1.0], [7, 8, 9])
    other = Scores([-1.0, -2.5], [-1.25, -5.0, -9.0], [7, 3, 9])
    assert difference(one, other) == {"prefill": 0.5, "decode": 0.25, "same tokens": 1}
    assert difference(one, one) == {"prefill": 0, "decode": 0, "same tokens": 3}
    assert difference(one, one._replace(tokens=[1, 8, 9]))["decode"] is None
