base-image: vllm/vllm-openai:v0.32.0
cuda: [13, 0]
env:
  FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED: 1   # otherwise each start compiles FlashAttention 4's kernels again
