description: Qwen3-Omni 30B-A3B in BF16; text and speech out
checkpoint: Qwen/Qwen3-Omni-30B-A3B-Instruct
model-type: qwen3_omni_moe
weights-gb: 70.5
engine: omni
options:
  enable-auto-tool-choice: true
  tool-call-parser: hermes
  # vllm-omni's profile for its V2 model runner: speech chunks grow to 25 frames, and code2wav runs in batches.
  deploy-config: qwen3_omni_moe_mrv2.yaml
  # The three stages load and compile one after another, which exceeds vllm-omni's timeouts on a cold cache.
  stage-init-timeout: 1800
  init-timeout: 3600
stages:
  0: {max_model_len: 32768}   # the thinker; 1 is the talker and 2 makes the waveform
gpus:
  h200: &large-gpu
    - count: 2
      verified: &dry-load passed the dry load on header-only fixtures at its real shapes
      stages:
        0: {devices: "0", gpu_memory_utilization: 0.9}
        1: {devices: "1", gpu_memory_utilization: 0.6}
        2: {devices: "1", gpu_memory_utilization: 0.1}
    - count: 1
      verified: *dry-load
      # Each utilization is a fraction of the whole GPU, so their sum stays below 1.
      stages:
        0: {devices: "0", gpu_memory_utilization: 0.65, max_num_seqs: 16, max_num_batched_tokens: 8192}
        1: {devices: "0", gpu_memory_utilization: 0.15, max_num_seqs: 16, max_num_batched_tokens: 8192}
        2: {devices: "0", gpu_memory_utilization: 0.1, max_num_seqs: 16}
  b200: *large-gpu
  rtx5090:
    unsupported: the thinker alone would take four GPUs, so use qwen3-omni
known-answers:
  request: {modalities: [text]}
  prompts:
    - {ask: "What is the capital of France? Answer in one word.", expect: Paris}
    - {ask: "What is 17 + 25? Answer with the number only.", expect: "42"}
    - {ask: "Which planet is the largest in the solar system? Answer in one word.", expect: Jupiter}
