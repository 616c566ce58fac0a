description: Qwen3.6 35B-A3B in NVFP4 and FP8; text and images in
checkpoint: nvidia/Qwen3.6-35B-A3B-NVFP4
model-type: qwen3_5_moe
weights-gb: 23.4
# The KV cache stays in BF16: the checkpoint has no scales for it, and only one layer in four has one.
options:
  enable-auto-tool-choice: true
  tool-call-parser: qwen3_coder
  reasoning-parser: qwen3
  max-model-len: 262144
gpus:
  h200:
    count: 1
    verified: served a small random checkpoint on an H200; passed the dry load on header-only fixtures at its real shapes
  b200:
    count: 1
    verified: &dry-load passed the dry load on header-only fixtures at its real shapes
  rtx5090:
    count: 1
    options: {max-num-seqs: 8}   # every sequence holds a DeltaNet state
    verified: *dry-load
known-answers:
  request: {chat_template_kwargs: {enable_thinking: false}}
  prompts:
    - {ask: "What is the capital of France? Answer in one word.", expect: Paris}
    - {ask: "What is 17 + 25? Answer with the number only.", expect: "42"}
    - {ask: "Which planet is the largest in the solar system? Answer in one word.", expect: Jupiter}
