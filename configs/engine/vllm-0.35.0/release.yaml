base-image: vllm/vllm-openai:v0.35.0
cuda: [13, 2]
