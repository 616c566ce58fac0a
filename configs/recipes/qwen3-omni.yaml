description: Qwen3-Omni 30B-A3B with an NVFP4 thinker; text and speech out
checkpoint: YihongJin/Qwen3-Omni-30B-A3B-Instruct-NVFP4-W4A4-full-thinker-awqclip
model-type: qwen3_omni_moe
weights-gb: 27.5
engine: omni
options:
  enable-auto-tool-choice: true
  tool-call-parser: hermes
  # vllm-omni's profile for its V2 model runner: speech chunks grow to 25 frames, and code2wav runs in batches.
  deploy-config: qwen3_omni_moe_mrv2.yaml
  # Where the stages load and compile one after another, a cold start exceeds vllm-omni's timeouts.
  stage-init-timeout: 1800
  init-timeout: 3600
stages:
  0: {max_model_len: 32768}   # the thinker; 1 is the talker and 2 makes the waveform
env:
  # On Blackwell, FlashInfer's CUTLASS kernels: its TRT-LLM ones are reported to fail on this checkpoint.
  VLLM_FLASHINFER_MOE_BACKEND: throughput
gpus:
  h200:
    - count: 2
      verified: &dry-load passed the dry load on header-only fixtures at its real shapes
      options: &together {parallel-stage-init: true}
      stages:
        # The fused layers run every step, so torch.compile would only delay the start.
        0: {devices: "0", gpu_memory_utilization: 0.9, compilation_config: &fused {mode: 0, cudagraph_mode: FULL, max_cudagraph_capture_size: 384}}
        1: {devices: "1", gpu_memory_utilization: 0.6, compilation_config: *fused}
        2: {devices: "1", gpu_memory_utilization: 0.1}
    - count: 1
      verified: served random weights at full size on an H200; passed the dry load on header-only fixtures at its real shapes
      options: *together
      # Each utilization is a fraction of the whole GPU, so their sum stays below 1.
      stages:
        0: {devices: "0", gpu_memory_utilization: 0.52, max_num_batched_tokens: 8192, compilation_config: *fused}
        # The talker cannot resume a preempted request, so its KV cache holds this many at full length.
        1: {devices: "0", gpu_memory_utilization: 0.32, max_num_seqs: 48, max_num_batched_tokens: 8192, compilation_config: *fused}
        2: {devices: "0", gpu_memory_utilization: 0.04}
  b200:
    - count: 2
      verified: *dry-load
      stages:
        0: {devices: "0", gpu_memory_utilization: 0.9}
        1: {devices: "1", gpu_memory_utilization: 0.6}
        2: {devices: "1", gpu_memory_utilization: 0.1}
    - count: 1
      verified: *dry-load
      stages:
        0: {devices: "0", gpu_memory_utilization: 0.55, max_num_seqs: 16, max_num_batched_tokens: 8192}
        1: {devices: "0", gpu_memory_utilization: 0.22, max_num_seqs: 16, max_num_batched_tokens: 8192}
        2: {devices: "0", gpu_memory_utilization: 0.1, max_num_seqs: 16}
  rtx5090:
    # One GPU holds the thinker, but not the speech stages beside it.
    - count: 2
      verified: *dry-load
      stages:
        0: {devices: "0", gpu_memory_utilization: 0.9, max_num_seqs: 8, max_num_batched_tokens: 8192}
        1: {devices: "1", gpu_memory_utilization: 0.6, max_num_seqs: 8, max_num_batched_tokens: 8192}
        2: {devices: "1", gpu_memory_utilization: 0.2, max_num_seqs: 8}
known-answers:
  request: {modalities: [text]}
  prompts:
    - {ask: "What is the capital of France? Answer in one word.", expect: Paris}
    - {ask: "What is 17 + 25? Answer with the number only.", expect: "42"}
    - {ask: "Which planet is the largest in the solar system? Answer in one word.", expect: Jupiter}
