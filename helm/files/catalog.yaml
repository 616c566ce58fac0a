# Results from serving/catalog, for the templates to look up. For a recipe on a GPU:
#   counts  each layout's GPU count, over all nodes. The first is the default
#   nodes   maps a GPU count to its number of nodes, or to 0 if there is no such layout
#   wider   the same for counts that `nodes` lacks, indexed by the count modulo this list's length
# BEGIN catalog: written by `make generate-deploy`
knownAnswers: {"max-tokens": 256, "prompts": [{"ask": "What is the capital of France? Answer in one word.", "expect": "Paris"}, {"ask": "What is the capital of Japan? Answer in one word.", "expect": "Tokyo"}, {"ask": "What is the capital of Italy? Answer in one word.", "expect": "Rome"}]}
vllm: {"text": ["0.36.0", "0.32.0"], "omni": ["0.32.0"]}
gatewayLimits: {"bodyMib": 64, "bufferedMib": 1024}
gpus:
  b200:
    presets: b200
    product: "NVIDIA-B200"
    memoryMib: 183359
    images:
      text: {"0.36.0": "b200", "0.32.0": "b200-vllm0.32.0"}
      omni: {"0.32.0": "b200-omni"}
  cpu:
    presets: cpu
    product: null
    memoryMib: 0
    images:
      text: {"0.36.0": "cpu", "0.32.0": "cpu-vllm0.32.0"}
      omni: {"0.32.0": "cpu-omni"}
  h100:
    presets: h200
    product: "NVIDIA-H100-80GB-HBM3"
    memoryMib: 81559
    images:
      text: {"0.36.0": "h200", "0.32.0": "h200-vllm0.32.0"}
      omni: {"0.32.0": "h200-omni"}
  h200:
    presets: h200
    product: "NVIDIA-H200"
    memoryMib: 143771
    images:
      text: {"0.36.0": "h200", "0.32.0": "h200-vllm0.32.0"}
      omni: {"0.32.0": "h200-omni"}
  rtx5090:
    presets: rtx5090
    product: "NVIDIA-GeForce-RTX-5090"
    memoryMib: 32607
    images:
      text: {"0.36.0": "rtx5090", "0.32.0": "rtx5090-vllm0.32.0"}
      omni: {"0.32.0": "rtx5090-omni"}
recipes:
  demo:
    engine: text
    vllm: "0.36.0"
    cacheSize: 16Gi
    gpus:
      cpu: {"counts": [1], "nodes": {"1": 1}, "wider": [0]}
    unsupported:
      b200: "the recipe has no entry for this GPU"
      h100: "the recipe has no entry for this GPU"
      h200: "the recipe has no entry for this GPU"
      rtx5090: "the recipe has no entry for this GPU"
  gemma-4:
    engine: text
    vllm: "0.36.0"
    cacheSize: 64Gi
    gpus:
      b200: {"counts": [1, 4], "nodes": {"1": 1, "2": 1, "3": 1, "4": 1}, "wider": [1]}
      h100: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      h200: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      rtx5090: {"counts": [1, 2], "nodes": {"1": 1, "2": 1}, "wider": [1]}
    unsupported:
      cpu: "it needs a GPU"
  gemma-4-mtp:
    engine: text
    vllm: "0.36.0"
    cacheSize: 64Gi
    gpus:
      b200: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      h100: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      h200: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      rtx5090: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
    unsupported:
      cpu: "it needs a GPU"
  glm-5.3:
    engine: text
    vllm: "0.36.0"
    cacheSize: 1024Gi
    gpus:
      b200: {"counts": [8, 4], "nodes": {"1": 0, "2": 0, "3": 0, "4": 1, "5": 1, "6": 1, "7": 1, "8": 1}, "wider": [1]}
      h100: {"counts": [8], "nodes": {"1": 0, "2": 0, "3": 0, "4": 0, "5": 0, "6": 0, "7": 0, "8": 1}, "wider": [1]}
      h200: {"counts": [8, 4], "nodes": {"1": 0, "2": 0, "3": 0, "4": 1, "5": 1, "6": 1, "7": 1, "8": 1}, "wider": [1]}
    unsupported:
      cpu: "it needs a GPU"
      rtx5090: "eight GPUs would each need 58 GB for weights and have 32"
  glm-5.3-bf16:
    engine: text
    vllm: "0.36.0"
    cacheSize: 2048Gi
    gpus:
      b200: {"counts": [16], "nodes": {"1": 0, "2": 0, "3": 0, "4": 0, "5": 0, "6": 0, "7": 0, "8": 0, "9": 0, "10": 0, "11": 0, "12": 0, "13": 0, "14": 0, "15": 0, "16": 2}, "wider": [2, 0]}
      h200: {"counts": [16], "nodes": {"1": 0, "2": 0, "3": 0, "4": 0, "5": 0, "6": 0, "7": 0, "8": 0, "9": 0, "10": 0, "11": 0, "12": 0, "13": 0, "14": 0, "15": 0, "16": 2}, "wider": [2, 0]}
    unsupported:
      cpu: "it needs a GPU"
      h100: "'glm-5.3-bf16' has 1506.7 GB of weights, more than its layouts hold on GPUs of 80 GiB. `patchbay recipes` lists smaller checkpoints"
      rtx5090: "its 1,507 GB of weights would fill about fifty GPUs"
  glm-5.3-fp8:
    engine: text
    vllm: "0.36.0"
    cacheSize: 1024Gi
    gpus:
      b200: {"counts": [8], "nodes": {"1": 0, "2": 0, "3": 0, "4": 0, "5": 0, "6": 0, "7": 0, "8": 1}, "wider": [1]}
      h200: {"counts": [8], "nodes": {"1": 0, "2": 0, "3": 0, "4": 0, "5": 0, "6": 0, "7": 0, "8": 1}, "wider": [1]}
    unsupported:
      cpu: "it needs a GPU"
      h100: "'glm-5.3-fp8' has 755.7 GB of weights, more than its layouts hold on GPUs of 80 GiB. `patchbay recipes` lists smaller checkpoints"
      rtx5090: "eight GPUs would each need 94 GB for weights and have 32"
  llama-4:
    engine: text
    vllm: "0.36.0"
    cacheSize: 128Gi
    gpus:
      b200: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      h100: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      h200: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      rtx5090: {"counts": [4], "nodes": {"1": 0, "2": 0, "3": 0, "4": 1}, "wider": [1]}
    unsupported:
      cpu: "it needs a GPU"
  llama-4-fp8:
    engine: text
    vllm: "0.36.0"
    cacheSize: 256Gi
    gpus:
      b200: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      h100: {"counts": [2], "nodes": {"1": 0, "2": 1}, "wider": [1]}
      h200: {"counts": [2, 1], "nodes": {"1": 1, "2": 1}, "wider": [1]}
      rtx5090: {"counts": [8], "nodes": {"1": 0, "2": 0, "3": 0, "4": 0, "5": 0, "6": 0, "7": 0, "8": 1}, "wider": [1]}
    unsupported:
      cpu: "it needs a GPU"
  llama-4-int4:
    engine: text
    vllm: "0.36.0"
    cacheSize: 128Gi
    gpus:
      b200: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      h100: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      h200: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      rtx5090: {"counts": [4], "nodes": {"1": 0, "2": 0, "3": 0, "4": 1}, "wider": [1]}
    unsupported:
      cpu: "it needs a GPU"
  nemotron-3:
    engine: text
    vllm: "0.36.0"
    cacheSize: 64Gi
    gpus:
      b200: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      h100: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      h200: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      rtx5090: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
    unsupported:
      cpu: "it needs a GPU"
  qwen3-omni:
    engine: omni
    vllm: "0.32.0"
    cacheSize: 64Gi
    gpus:
      b200: {"counts": [2, 1], "nodes": {"1": 1, "2": 1}, "wider": [0]}
      h100: {"counts": [2, 1], "nodes": {"1": 1, "2": 1}, "wider": [0]}
      h200: {"counts": [2, 1], "nodes": {"1": 1, "2": 1}, "wider": [0]}
      rtx5090: {"counts": [2], "nodes": {"1": 0, "2": 1}, "wider": [0]}
    unsupported:
      cpu: "it needs a GPU"
  qwen3-omni-bf16:
    engine: omni
    vllm: "0.32.0"
    cacheSize: 128Gi
    gpus:
      b200: {"counts": [2, 1], "nodes": {"1": 1, "2": 1}, "wider": [0]}
      h100: {"counts": [2, 1], "nodes": {"1": 1, "2": 1}, "wider": [0]}
      h200: {"counts": [2, 1], "nodes": {"1": 1, "2": 1}, "wider": [0]}
    unsupported:
      cpu: "it needs a GPU"
      rtx5090: "the thinker alone would take four GPUs, so use qwen3-omni"
  qwen3.6:
    engine: text
    vllm: "0.36.0"
    cacheSize: 64Gi
    gpus:
      b200: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      h100: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      h200: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
      rtx5090: {"counts": [1], "nodes": {"1": 1}, "wider": [1]}
    unsupported:
      cpu: "it needs a GPU"
# END catalog
