#!/bin/sh
# add-omni.sh TEXT_LOCK OMNI_LOCK: adds vllm-omni, and the realtime route's VAD model, to an image that has vLLM.
set -eu
UV_PYTHON=$(command -v python3)
export UV_PYTHON UV_BREAK_SYSTEM_PACKAGES=1 UV_NO_CACHE=1

uv pip list --format freeze > /tmp/base.txt
python3 "$(dirname "$0")/constraints.py" /tmp/base.txt "$2" > /tmp/constraints.txt
# Packages that the omni lock adds to the text lock, or changes in it, get exactly the locked version.
grep -vxFf "$1" "$2" >> /tmp/constraints.txt

# Upstream ships a newer NCCL than torch requires, which a resolver would undo.
grep -E '^(torch|torchaudio|torchvision|triton|nvidia-[^=]*|cuda-[^=]*)==' /tmp/base.txt > /tmp/overrides.txt
# This would overwrite the cv2 module of vLLM's headless build.
echo 'opencv-python ; sys_platform == "never"' >> /tmp/overrides.txt

uv pip install --compile-bytecode --constraints /tmp/constraints.txt --overrides /tmp/overrides.txt vllm-omni silero-vad
rm /tmp/base.txt /tmp/constraints.txt /tmp/overrides.txt
