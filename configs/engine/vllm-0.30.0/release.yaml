base-image: vllm/vllm-openai:v0.30.0
cuda: [13, 0]
