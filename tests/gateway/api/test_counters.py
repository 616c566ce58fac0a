"""Parsing an engine's /metrics page."""

from unittest import mock

import pytest

from serving.gateway.api import counters

PROPOSED, ACCEPTED = (b"vllm:spec_decode_num_%b_tokens_total" % kind for kind in (b"draft", b"accepted"))


def test_counters_are_summed_over_labels_and_pages():
    first = b'%b{engine="0",model_name="a} 9"} 1.5e+06\n%b{engine="1"} 20.0\n%b 7\n' % (PROPOSED, PROPOSED, ACCEPTED)
    second = b"# TYPE %b counter\n%b 3.0\n%b_per_pos 100.0\n" % (PROPOSED, PROPOSED, ACCEPTED)
    assert counters.spec_decode_counters([first, second]) == {"proposed": 1_500_023, "accepted": 7}
    assert counters.spec_decode_counters([b"vllm:prompt_tokens_total 1.0\n"]) is None


@pytest.mark.parametrize(
    "rest", [b"", b" NaN", b" +Inf", b" -1", b" many", b'{a="b', b"{a} 1", b" \xff", b" " + b"9" * 400]
)
def test_a_malformed_line_is_skipped(rest):
    page = b"%b%b\n%b 5.0\n" % (PROPOSED, rest, PROPOSED)
    assert counters.spec_decode_counters([page]) == {"proposed": 5, "accepted": 0}


def test_other_metrics_never_reach_the_slow_parser():
    page = b'vllm:e2e_request_latency_seconds_bucket{le="1"} 1.0\n' * 5000 + PROPOSED + b" 5.0\n"
    parse = counters.text_string_to_metric_families
    with mock.patch.object(counters, "text_string_to_metric_families", wraps=parse) as spy:
        counters.spec_decode_counters([page])
    spy.assert_called_once_with(f"{PROPOSED.decode()} 5.0")
