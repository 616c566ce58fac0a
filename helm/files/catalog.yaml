# What the chart needs to know of configs/. `count` is the GPUs over all nodes; the preferred layout is first.
# BEGIN catalog: written by `make generate-deploy`
vllm: {"text": ["0.35.0", "0.30.0"], "omni": ["0.30.0"]}
gpus:
  b200: {"presets": "b200", "product": "NVIDIA-B200"}
  cpu: {"presets": "cpu", "product": null}
  h100: {"presets": "h200", "product": "NVIDIA-H100-80GB-HBM3"}
  h200: {"presets": "h200", "product": "NVIDIA-H200"}
  rtx5090: {"presets": "rtx5090", "product": "NVIDIA-GeForce-RTX-5090"}
recipes:
  demo:
    engine: text
    cacheSize: 16Gi
    gpus:
      cpu: [{"count": 1, "nodes": 1}]
  gemma-4:
    engine: text
    cacheSize: 64Gi
    gpus:
      b200: [{"count": 1, "nodes": 1}, {"count": 4, "nodes": 1}]
      h100: [{"count": 1, "nodes": 1}]
      h200: [{"count": 1, "nodes": 1}]
      rtx5090: [{"count": 1, "nodes": 1}, {"count": 2, "nodes": 1}]
  glm-5.3:
    engine: text
    cacheSize: 1024Gi
    gpus:
      b200: [{"count": 8, "nodes": 1}, {"count": 4, "nodes": 1}]
      h100: [{"count": 8, "nodes": 1}]
      h200: [{"count": 8, "nodes": 1}, {"count": 4, "nodes": 1}]
  glm-5.3-bf16:
    engine: text
    cacheSize: 2048Gi
    gpus:
      b200: [{"count": 16, "nodes": 2}]
      h200: [{"count": 16, "nodes": 2}]
  glm-5.3-fp8:
    engine: text
    cacheSize: 1024Gi
    gpus:
      b200: [{"count": 8, "nodes": 1}]
      h200: [{"count": 8, "nodes": 1}]
  llama-4:
    engine: text
    cacheSize: 128Gi
    gpus:
      b200: [{"count": 1, "nodes": 1}]
      h100: [{"count": 1, "nodes": 1}]
      h200: [{"count": 1, "nodes": 1}]
      rtx5090: [{"count": 4, "nodes": 1}]
  llama-4-fp8:
    engine: text
    cacheSize: 256Gi
    gpus:
      b200: [{"count": 1, "nodes": 1}]
      h100: [{"count": 2, "nodes": 1}]
      h200: [{"count": 2, "nodes": 1}, {"count": 1, "nodes": 1}]
      rtx5090: [{"count": 8, "nodes": 1}]
  llama-4-int4:
    engine: text
    cacheSize: 128Gi
    gpus:
      b200: [{"count": 1, "nodes": 1}]
      h100: [{"count": 1, "nodes": 1}]
      h200: [{"count": 1, "nodes": 1}]
      rtx5090: [{"count": 4, "nodes": 1}]
  nemotron-3:
    engine: text
    cacheSize: 64Gi
    gpus:
      b200: [{"count": 1, "nodes": 1}]
      h100: [{"count": 1, "nodes": 1}]
      h200: [{"count": 1, "nodes": 1}]
      rtx5090: [{"count": 1, "nodes": 1}]
  qwen3-omni:
    engine: omni
    cacheSize: 64Gi
    gpus:
      b200: [{"count": 2, "nodes": 1}, {"count": 1, "nodes": 1}]
      h100: [{"count": 2, "nodes": 1}, {"count": 1, "nodes": 1}]
      h200: [{"count": 2, "nodes": 1}, {"count": 1, "nodes": 1}]
      rtx5090: [{"count": 2, "nodes": 1}]
  qwen3-omni-bf16:
    engine: omni
    cacheSize: 128Gi
    gpus:
      b200: [{"count": 2, "nodes": 1}, {"count": 1, "nodes": 1}]
      h100: [{"count": 2, "nodes": 1}, {"count": 1, "nodes": 1}]
      h200: [{"count": 2, "nodes": 1}, {"count": 1, "nodes": 1}]
# END catalog
