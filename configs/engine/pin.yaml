# A vLLM release's locks and settings live in vllm-VERSION/ beside this file, and patches in patches/NAME-VERSION/.
vllm: 0.36.0
vllm-omni: 0.32.0rc1
omni-vllm: 0.32.0  # the release that vllm-omni needs; a text recipe may also run on it
