"""Combines varied_worker.py and recording_worker.py, since a worker takes only one extension."""

from tests.gpu.in_engine import recording_worker, varied_worker


class Extension(varied_worker.Extension, recording_worker.Extension):
    pass
