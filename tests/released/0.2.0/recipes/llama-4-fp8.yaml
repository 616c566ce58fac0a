description: Llama-4 Scout in FP8; text and images in
checkpoint: nvidia/Llama-4-Scout-17B-16E-Instruct-FP8
model-type: llama4
weights-gb: 114
options:
  enable-auto-tool-choice: true
  tool-call-parser: llama4_pythonic
  chat-template: llama-4.jinja
  kv-cache-dtype: fp8
  max-model-len: 131072   # the checkpoint's own default is ten million
  max-num-batched-tokens: 8192
gpus:
  h200:
    - count: 2
      verified: &dry-load passed the dry load on header-only fixtures at its real shapes
    - {count: 1, options: {max-model-len: 65536, max-num-seqs: 64}, verified: *dry-load}
  b200: {count: 1, verified: *dry-load}
  rtx5090: {count: 8, options: {max-num-seqs: 32}, verified: *dry-load}
known-answers:
  prompts:
    - {ask: "What is the capital of France? Answer in one word.", expect: Paris}
    - {ask: "What is 17 + 25? Answer with the number only.", expect: "42"}
    - {ask: "Which planet is the largest in the solar system? Answer in one word.", expect: Jupiter}
