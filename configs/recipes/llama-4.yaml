description: Llama-4 Scout in NVFP4; text and images in
checkpoint: nvidia/Llama-4-Scout-17B-16E-Instruct-NVFP4
model-type: llama4
weights-gb: 68
options:
  enable-auto-tool-choice: true
  tool-call-parser: llama4_pythonic
  chat-template: llama-4.jinja
  kv-cache-dtype: fp8
  max-model-len: 131072   # the checkpoint's own default is ten million
  max-num-batched-tokens: 8192
gpus:
  h200:
    count: 1
    verified: served random weights at full size on an H200, as text only; passed the dry load on header-only fixtures at its real shapes
  b200:
    count: 1
    verified: &dry-load passed the dry load on header-only fixtures at its real shapes
  rtx5090: {count: 4, options: {max-num-seqs: 32}, verified: *dry-load}
known-answers:
  prompts:
    - {ask: "What is the capital of France? Answer in one word.", expect: Paris}
    - {ask: "What is 17 + 25? Answer with the number only.", expect: "42"}
    - {ask: "Which planet is the largest in the solar system? Answer in one word.", expect: Jupiter}
