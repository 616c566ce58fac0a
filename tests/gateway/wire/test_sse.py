"""Splitting a stream into events."""

import itertools
import json

from hypothesis import given
from hypothesis import strategies as st

from serving.gateway.wire.sse import EventStream
from tests.gateway.harness import hypothesis_settings

texts = st.text(max_size=12)


@hypothesis_settings
@given(st.lists(st.tuples(texts, st.sampled_from(["\n\n", "\r\n\r\n"])), min_size=1), st.sets(st.integers(0, 200)))
def test_complete_events_are_emitted_at_once_for_any_split(events, cuts):
    encoded = [f"data: {json.dumps(text, ensure_ascii=False)}{blank}".encode() for text, blank in events]
    whole, ends = b"".join(encoded), [0, *itertools.accumulate(map(len, encoded))]
    stream, passed = EventStream(), b""
    for start, stop in itertools.pairwise(sorted({0, len(whole)} | {cut for cut in cuts if cut < len(whole)})):
        passed += stream.feed(whole[start:stop])
        assert passed == whole[: max(end for end in ends if end <= stop)]
