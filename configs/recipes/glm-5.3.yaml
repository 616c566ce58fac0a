description: GLM-5.3 with NVFP4 experts and its MTP draft
checkpoint: Inferact/GLM-5.3-NVFP4
model-type: glm_moe_dsa
weights-gb: 465
options:
  enable-auto-tool-choice: true
  tool-call-parser: glm47
  reasoning-parser: glm45
  max-model-len: 262144
  # The template knows low and high, and reads every other effort as max.
  reasoning-effort-map: {none: low, minimal: low, medium: high}
  kv-cache-dtype: fp8
  enable-expert-parallel: true
  speculative-config: {method: mtp, num_speculative_tokens: 5}
on-vllm:
  0.32.0: {options: {reasoning-effort-map: null}}   # that release has no such option
gpus:
  h200:
    - count: 8
      verified: >-
        served random weights with four layers on one H200; passed the dry load on header-only fixtures at its real shapes
      options:
        # The draft model's experts are BF16. Hopper's default backend for those needs FlashInfer to download kernels.
        speculative-config: {method: mtp, num_speculative_tokens: 5, moe_backend: triton}
    - count: 4
      verified: &dry-load passed the dry load on header-only fixtures at its real shapes
      options:
        max-model-len: 65536
        max-num-seqs: 32
        speculative-config: {method: mtp, num_speculative_tokens: 3, moe_backend: triton}
  b200:
    - {count: 8, options: {kv-cache-dtype: fp8_e4m3}, verified: *dry-load}
    - {count: 4, options: {kv-cache-dtype: fp8_e4m3}, verified: *dry-load}
  rtx5090:
    unsupported: eight GPUs would each need 58 GB for weights and have 32
known-answers:
  max-tokens: 1024
  request: {reasoning_effort: low}   # the model's reasoning cannot be turned off
  prompts:
    - {ask: "What is the capital of France? Answer in one word.", expect: Paris}
    - {ask: "What is 17 + 25? Answer with the number only.", expect: "42"}
    - {ask: "Which planet is the largest in the solar system? Answer in one word.", expect: Jupiter}
