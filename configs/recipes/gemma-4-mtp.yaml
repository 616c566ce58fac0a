description: Gemma-4 26B-A4B with NVFP4 experts and its MTP draft; text and images in
checkpoint: nvidia/Gemma-4-26B-A4B-NVFP4
# No model-type, so that other Gemma-4 checkpoints inherit from gemma-4: the draft model fits only this one.
weights-gb: 18.8
options:
  enable-auto-tool-choice: true
  tool-call-parser: gemma4
  reasoning-parser: gemma4
  chat-template: gemma-4.jinja
  kv-cache-dtype: fp8
  max-model-len: 131072
  max-num-seqs: 128   # speculative decoding computes logits for five tokens of each sequence per step
  speculative-config: {method: mtp, model: google/gemma-4-26B-A4B-it-assistant, num_speculative_tokens: 4}
gpus:
  h200:
    count: 1
    on-vllm:
      # As in gemma-4: that release would choose FlashInfer.
      0.32.0: {options: {attention-backend: TRITON_ATTN}}
      0.36.0:
        options:
          # The head is three quarters of the draft model. Its rounding changes the proposals, never the output.
          speculative-config:
            {method: mtp, model: google/gemma-4-26B-A4B-it-assistant, num_speculative_tokens: 4, draft_lm_head_quantization: fp8}
    verified: served random weights at full size on an H200, and with the FP8 head only when small; passed the dry load on header-only fixtures at its real shapes
  b200:
    count: 1
    verified: &dry-load passed the dry load on header-only fixtures at its real shapes
  rtx5090:
    count: 1
    options: {gpu-memory-utilization: 0.9, max-num-batched-tokens: 4096, max-num-seqs: 4}
    verified: *dry-load
known-answers:
  prompts:
    - {ask: "What is the capital of France? Answer in one word.", expect: Paris}
    - {ask: "What is 17 + 25? Answer with the number only.", expect: "42"}
    - {ask: "Which planet is the largest in the solar system? Answer in one word.", expect: Jupiter}
