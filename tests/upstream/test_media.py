"""The cache keys of decoded media, and a request's budget for them."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.move]


@pytest.mark.parametrize("uuid_use", ["no uuid", "one uuid"])
def test_frames_that_decode_differently_share_no_cache_entry(observed, uuid_use):
    white, black, white_again = observed("video_frames")[uuid_use]
    assert white["key"] != black["key"]
    assert white["brightness"] > black["brightness"]
    assert white_again == white


def test_every_audio_channel_counts_towards_the_budget(observed):
    """The budget holds 20 mono clips."""
    assert observed("audio_budget") == {"1": 20, "8": 2}
