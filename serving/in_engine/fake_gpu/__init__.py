"""What stands in for a GPU, so that vLLM's real layers can be built on a host without one."""
