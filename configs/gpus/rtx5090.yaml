card: {device-name: NVIDIA GeForce RTX 5090, capability: [12, 0], memory-mib: 32607, multiprocessors: 170}
# The driver compiles these, so it must be as new as the wheel's CUDA version.
ptx-kernels:
  - {name: FlashAttention 2}
env:
  VLLM_USE_FLASHINFER_MOE_FP4: 1    # NVFP4 experts run on FlashInfer's FP4 kernels, or the start fails
  TORCH_CUDA_ARCH_LIST: 12.0a       # kernels built at run time target only this GPU
  FLASHINFER_CUDA_ARCH_LIST: 12.0f  # likewise; FlashInfer builds for the SM120 family
  MAX_JOBS: 4                       # a workstation has less memory for compilers than a server
  FLASHINFER_NVCC_THREADS: 1        # threads would multiply that limit
