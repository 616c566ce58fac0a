"""One vLLM process: the host's hardware, its launch, and its log."""
