description: Nemotron-3 Nano 30B-A3B in NVFP4, a Mamba hybrid with non-gated experts
checkpoint: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4
model-type: nemotron_h
weights-gb: 19.3
options:
  enable-auto-tool-choice: true
  tool-call-parser: qwen3_coder
  reasoning-parser: nemotron_v3
  kv-cache-dtype: fp8
  max-model-len: 262144
gpus:
  h200:
    count: 1
    # vLLM would choose FlashAttention 4 with an FP8 KV cache. That is no faster here, and compiles while the first requests wait.
    options: {attention-config: {flash_attn_version: 3}}
    verified: served random weights at full size on an H200; passed the dry load on header-only fixtures at its real shapes
  b200:
    count: 1
    verified: &dry-load passed the dry load on header-only fixtures at its real shapes
  rtx5090:
    count: 1
    options: {max-num-seqs: 8}   # every sequence holds a Mamba state
    verified: *dry-load
known-answers:
  max-tokens: 1024
  request: {chat_template_kwargs: {enable_thinking: false}}
  prompts:
    - {ask: "What is the capital of France? Answer in one word.", expect: Paris}
    - {ask: "What is 17 + 25? Answer with the number only.", expect: "42"}
    - {ask: "Which planet is the largest in the solar system? Answer in one word.", expect: Jupiter}
