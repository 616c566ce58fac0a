# Locks live in vllm-VERSION/ beside this file, and patches in patches/NAME-VERSION/.
vllm: 0.30.0
vllm-omni: 0.30.0
