description: Gemma-4 26B-A4B with NVFP4 experts; text and images in
checkpoint: nvidia/Gemma-4-26B-A4B-NVFP4
model-type: gemma4
weights-gb: 18.8
options:
  enable-auto-tool-choice: true
  tool-call-parser: gemma4
  reasoning-parser: gemma4
  chat-template: gemma-4.jinja
  kv-cache-dtype: fp8
  max-model-len: 131072
gpus:
  h200:
    count: 1
    on-vllm:
      # That release would choose FlashInfer, which compiles for many minutes on a host without its prebuilt kernels.
      0.32.0: {options: {attention-backend: TRITON_ATTN}}
      # Without a CUDA graph, a prefill of this size is bound by Python's launch overhead.
      0.36.0: {options: {compilation-config: {max_prefill_cudagraph_capture_tokens: 1024}}}
    verified: served random weights at full size on an H200; passed the dry load on header-only fixtures at its real shapes
  b200:
    - count: 1
      verified: &dry-load passed the dry load on header-only fixtures at its real shapes
    - count: 4
      verified: *dry-load
  rtx5090:
    - count: 1
      verified: *dry-load
      options: {gpu-memory-utilization: 0.9, max-num-batched-tokens: 4096, max-num-seqs: 4}
    - count: 2
      verified: *dry-load
      options: {gpu-memory-utilization: 0.9, max-num-batched-tokens: 4096, max-num-seqs: 32}
known-answers:
  prompts:
    - {ask: "What is the capital of France? Answer in one word.", expect: Paris}
    - {ask: "What is 17 + 25? Answer with the number only.", expect: "42"}
    - {ask: "Which planet is the largest in the solar system? Answer in one word.", expect: Jupiter}
