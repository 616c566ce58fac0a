description: GLM-5.3 in BF16, as a pipeline over two nodes of eight GPUs
checkpoint: zai-org/GLM-5.3-BF16
model-type: glm_moe_dsa
weights-gb: 1506.7
options:
  enable-auto-tool-choice: true
  tool-call-parser: glm47
  reasoning-parser: glm45
  max-model-len: 262144
  # The template knows low and high, and reads every other effort as max.
  reasoning-effort-map: {none: low, minimal: low, medium: high}
on-vllm:
  0.32.0:
    options: {reasoning-effort-map: null}   # that release has no such option
    # An even split starts the second stage at layer 39, which reuses layer 38's top-k token indices.
    # That release does not send them between stages, and would answer wrongly.
    env: {VLLM_PP_LAYER_PARTITION: "38,40"}
gpus:
  h200:
    count: 16
    nodes: 2
    verified: &dry-load passed the dry load on header-only fixtures at its real shapes
  b200:
    count: 16
    nodes: 2
    # Each pipeline stage takes its block size from its first layer: 64 with an indexer, 32 without. They must agree.
    options: {block-size: 64}
    verified: *dry-load
  rtx5090:
    unsupported: its 1,507 GB of weights would fill about fifty GPUs
known-answers:
  max-tokens: 1024
  request: {reasoning_effort: low}   # the model's reasoning cannot be turned off
  prompts:
    - {ask: "What is the capital of France? Answer in one word.", expect: Paris}
    - {ask: "What is 17 + 25? Answer with the number only.", expect: "42"}
    - {ask: "Which planet is the largest in the solar system? Answer in one word.", expect: Jupiter}
