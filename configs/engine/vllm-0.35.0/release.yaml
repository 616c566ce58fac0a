base-image: vllm/vllm-openai:v0.35.0
cuda-major: 13
