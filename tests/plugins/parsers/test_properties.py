"""Rules that hold for every reply. `make bench-parser-rules` runs many more examples, through vLLM."""

import pytest

from testkit.tool_calls.examples import broken_rules, draw_example
from testkit.tool_calls.formats import FORMATS
from tests.plugins.parsers.replies import parse_chunks


@pytest.mark.parametrize("family", FORMATS)
def test_calls_round_trip_streams_equal_whole_replies_and_nothing_is_dropped(family):
    def parse(example, output, streamed):
        whole = parse_chunks(family, example.tools, [output])
        if streamed:
            assert parse_chunks(family, example.tools, example.chunks(output)) == whole, example.seed
        return whole

    failures = {seed: rules for seed in range(200) if (rules := broken_rules(draw_example(family, seed), parse))}
    assert failures == {}
