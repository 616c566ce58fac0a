# No GPU: the same patched wheel on Patchbay's CPU platform. For the demo and small unquantized models.
env:
  PATCHBAY_CPU_PLATFORM: 1          # switches the platform plugin on
  CUDA_VISIBLE_DEVICES: -1          # hides any GPU; an empty value would make vLLM count on Triton
  VLLM_HOST_IP: 127.0.0.1           # one process needs no routable address
  GLOO_SOCKET_IFNAME: lo            # likewise, and the host name may not resolve
  VLLM_CPU_OMP_THREADS_BIND: nobind # engines may share cores
  OMP_WAIT_POLICY: PASSIVE          # on shared cores, threads that spin make a step many times slower
  VLLM_ENABLE_V1_MULTIPROCESSING: 0 # saves a worker process, and its imports
  HUMMING_DISABLE_PARALLEL_BUILD: 1 # importing it would start two interpreters to compile GPU tools
options:
  enforce-eager: true               # compiling needs a C++ toolchain
  dtype: float32                    # BF16 is emulated, slowly, on most CPUs
  block-size: 32                    # the smallest that vLLM's CPU backend prefers, so short prefixes are cached
  kv-cache-memory-bytes: 512M       # the default is most of the host's memory
  gpu-memory-utilization: 0.05      # here the fraction of RAM that must be free at start; the line above sizes the KV cache
