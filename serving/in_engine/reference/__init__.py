"""The reference model: Transformers' classes in float32, run one layer at a time. It does not import vLLM."""


class CheckpointError(Exception):
    """The reference model cannot run this checkpoint. The message says why."""
