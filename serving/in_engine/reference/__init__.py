"""The reference model: Transformers' classes in float32, a layer at a time. It imports nothing of vLLM."""


class UnsupportedError(Exception):
    """No reference can be made of this checkpoint. The message says why."""
