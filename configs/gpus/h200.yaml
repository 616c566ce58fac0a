card: {device-name: NVIDIA H200, capability: [9, 0], memory-mib: 143771, multiprocessors: 132}
also:
  h100: {device-name: NVIDIA H100 80GB HBM3, capability: [9, 0], memory-mib: 81559, multiprocessors: 132}
# VLLM_USE_FLASHINFER_MOE_FP4 stays unset: Hopper has no FP4 unit for FlashInfer's kernels.
env:
  TORCH_CUDA_ARCH_LIST: 9.0a        # kernels built at run time target only this GPU
  FLASHINFER_CUDA_ARCH_LIST: 9.0a   # likewise
  MAX_JOBS: 8                       # one compiler for each core can exhaust the host's memory
  FLASHINFER_NVCC_THREADS: 1        # threads would multiply that limit
