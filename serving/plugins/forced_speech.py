"""What the API server and the talker agree on, for a request that gives the codes to speak."""

TICKET = "patchbay_forced_speech"
"""The key in the talker's `extra_args` that names the codes. Clients cannot guess its value."""
TALKER_STAGE = 1
