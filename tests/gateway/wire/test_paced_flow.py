"""The pause after a read of tiny chunks."""

import asyncio
from unittest.mock import Mock

import pytest

from serving.gateway.wire.paced_flow import PacedFlow


@pytest.mark.parametrize("wanted", [True, False])
async def test_reading_resumes_after_the_pause_and_only_if_it_is_wanted(wanted):
    transport = Mock(**{"is_closing.return_value": False})
    flow = PacedFlow(transport)
    flow.pause_reading()
    flow.pause_after(0.01)
    if wanted:
        flow.resume_reading()
    transport.resume_reading.assert_not_called()
    await asyncio.sleep(0.05)
    assert transport.resume_reading.called is wanted
    flow.resume_reading()
    transport.resume_reading.assert_called_once()
