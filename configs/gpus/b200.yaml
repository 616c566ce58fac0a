card: {device-name: NVIDIA B200, capability: [10, 0], memory-mib: 183359, multiprocessors: 148}
# The driver compiles these, so it must be as new as the wheel's CUDA version.
ptx-kernels:
  - {name: Marlin, recipes: [llama-4-int4, qwen3.6], options: {moe-backend: marlin, linear-backend: marlin}}
env:
  VLLM_USE_FLASHINFER_MOE_FP4: 1    # NVFP4 experts run on FlashInfer's FP4 kernels, or the start fails
  TORCH_CUDA_ARCH_LIST: 10.0a       # kernels built at run time target only this GPU
  FLASHINFER_CUDA_ARCH_LIST: 10.0a  # likewise
  MAX_JOBS: 8                       # one compiler for each core can exhaust the host's memory
  FLASHINFER_NVCC_THREADS: 1        # threads would multiply that limit
