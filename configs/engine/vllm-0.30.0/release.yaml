base-image: vllm/vllm-openai:v0.30.0
cuda: [13, 0]
options:
  allowed-origins: "[]"   # this release's default lets any web page call the engine
