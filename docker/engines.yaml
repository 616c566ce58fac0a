# The services that compose.yaml's engines extend: one entry for each image, under every usual spelling of its GPU.
# A name may end in -vllmVERSION. Compose cannot drop the -vllm where no version is set, so that alone is a name too.

x-engine: &engine
  pull_policy: never # it is built here, unless `up --pull missing` fetches it from REGISTRY
  entrypoint: [with-engine-key, VLLM_API_KEY, patchbay, serve]
  volumes: [engine-key:/var/lib/engine-key]
  init: true # as PID 1, an engine that is still importing would ignore SIGTERM
  restart: unless-stopped
  stop_grace_period: 135s # the engine takes up to 120 s to finish its streams
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  shm_size: 1g
  environment:
    HF_TOKEN: ${HF_TOKEN:-}
    HF_HUB_OFFLINE: ${HF_HUB_OFFLINE:-0}
    HF_HUB_CACHE: ${HUB_CACHE:-/cache/huggingface/hub}

x-gpu-engine: &gpu-engine
  <<: *engine
  shm_size: 32g # a ceiling, not a reservation
  ulimits: {memlock: -1} # NCCL pins its buffers
  # The engine uses as many GPUs as its layout needs, from the start of CUDA_VISIBLE_DEVICES.
  deploy: {resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}}

x-build: &build {context: .., dockerfile: docker/Dockerfile}

services:
  # BEGIN images: written by `make generate-deploy`
  b200: &b200
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.3.0-b200
    build: {<<: *build, args: {GPU: b200, VARIANT: text, BASE: "${BASE_0_36_0:-${BASE:-}}"}}
  b200-vllm: *b200
  b200-vllm0.36.0: *b200
  B200: *b200
  B200-vllm: *b200
  B200-vllm0.36.0: *b200
  NVIDIA B200: *b200
  NVIDIA B200-vllm: *b200
  NVIDIA B200-vllm0.36.0: *b200
  b200-vllm0.32.0: &b200-vllm0_32_0
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.3.0-b200-vllm0.32.0
    build: {<<: *build, args: {GPU: b200, VARIANT: text, VLLM_VERSION: "0.32.0", BASE: "${BASE_0_32_0:-${BASE:-}}"}}
  B200-vllm0.32.0: *b200-vllm0_32_0
  NVIDIA B200-vllm0.32.0: *b200-vllm0_32_0
  b200-omni: &b200-omni
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.3.0-b200-omni
    build: {<<: *build, args: {GPU: b200, VARIANT: omni, BASE: "${BASE_0_32_0:-${BASE:-}}"}}
  b200-omni-vllm: *b200-omni
  b200-omni-vllm0.32.0: *b200-omni
  B200-omni: *b200-omni
  B200-omni-vllm: *b200-omni
  B200-omni-vllm0.32.0: *b200-omni
  NVIDIA B200-omni: *b200-omni
  NVIDIA B200-omni-vllm: *b200-omni
  NVIDIA B200-omni-vllm0.32.0: *b200-omni
  cpu: &cpu
    <<: *engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.3.0-cpu
    build: {<<: *build, args: {GPU: cpu, VARIANT: text, VLLM_VERSION: "0.36.0", BASE: "${PYTHON_BASE:-python:3.12-slim-bookworm}", VLLM_FROM: lock}}
  cpu-vllm: *cpu
  cpu-vllm0.36.0: *cpu
  CPU: *cpu
  CPU-vllm: *cpu
  CPU-vllm0.36.0: *cpu
  cpu-vllm0.32.0: &cpu-vllm0_32_0
    <<: *engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.3.0-cpu-vllm0.32.0
    build: {<<: *build, args: {GPU: cpu, VARIANT: text, VLLM_VERSION: "0.32.0", BASE: "${PYTHON_BASE:-python:3.12-slim-bookworm}", VLLM_FROM: lock}}
  CPU-vllm0.32.0: *cpu-vllm0_32_0
  cpu-omni: &cpu-omni
    <<: *engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.3.0-cpu-omni
    build: {<<: *build, args: {GPU: cpu, VARIANT: omni, VLLM_VERSION: "0.32.0", BASE: "${PYTHON_BASE:-python:3.12-slim-bookworm}", VLLM_FROM: lock}}
  cpu-omni-vllm: *cpu-omni
  cpu-omni-vllm0.32.0: *cpu-omni
  CPU-omni: *cpu-omni
  CPU-omni-vllm: *cpu-omni
  CPU-omni-vllm0.32.0: *cpu-omni
  h200: &h200
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.3.0-h200
    build: {<<: *build, args: {GPU: h200, VARIANT: text, BASE: "${BASE_0_36_0:-${BASE:-}}"}}
  h100: *h200
  h100-vllm: *h200
  h100-vllm0.36.0: *h200
  H100: *h200
  H100-vllm: *h200
  H100-vllm0.36.0: *h200
  NVIDIA H100: *h200
  NVIDIA H100-vllm: *h200
  NVIDIA H100-vllm0.36.0: *h200
  h200-vllm: *h200
  h200-vllm0.36.0: *h200
  H200: *h200
  H200-vllm: *h200
  H200-vllm0.36.0: *h200
  NVIDIA H200: *h200
  NVIDIA H200-vllm: *h200
  NVIDIA H200-vllm0.36.0: *h200
  h200-vllm0.32.0: &h200-vllm0_32_0
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.3.0-h200-vllm0.32.0
    build: {<<: *build, args: {GPU: h200, VARIANT: text, VLLM_VERSION: "0.32.0", BASE: "${BASE_0_32_0:-${BASE:-}}"}}
  h100-vllm0.32.0: *h200-vllm0_32_0
  H100-vllm0.32.0: *h200-vllm0_32_0
  NVIDIA H100-vllm0.32.0: *h200-vllm0_32_0
  H200-vllm0.32.0: *h200-vllm0_32_0
  NVIDIA H200-vllm0.32.0: *h200-vllm0_32_0
  h200-omni: &h200-omni
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.3.0-h200-omni
    build: {<<: *build, args: {GPU: h200, VARIANT: omni, BASE: "${BASE_0_32_0:-${BASE:-}}"}}
  h100-omni: *h200-omni
  h100-omni-vllm: *h200-omni
  h100-omni-vllm0.32.0: *h200-omni
  H100-omni: *h200-omni
  H100-omni-vllm: *h200-omni
  H100-omni-vllm0.32.0: *h200-omni
  NVIDIA H100-omni: *h200-omni
  NVIDIA H100-omni-vllm: *h200-omni
  NVIDIA H100-omni-vllm0.32.0: *h200-omni
  h200-omni-vllm: *h200-omni
  h200-omni-vllm0.32.0: *h200-omni
  H200-omni: *h200-omni
  H200-omni-vllm: *h200-omni
  H200-omni-vllm0.32.0: *h200-omni
  NVIDIA H200-omni: *h200-omni
  NVIDIA H200-omni-vllm: *h200-omni
  NVIDIA H200-omni-vllm0.32.0: *h200-omni
  rtx5090: &rtx5090
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.3.0-rtx5090
    build: {<<: *build, args: {GPU: rtx5090, VARIANT: text, BASE: "${BASE_0_36_0:-${BASE:-}}"}}
  rtx5090-vllm: *rtx5090
  rtx5090-vllm0.36.0: *rtx5090
  RTX5090: *rtx5090
  RTX5090-vllm: *rtx5090
  RTX5090-vllm0.36.0: *rtx5090
  rtx 5090: *rtx5090
  rtx 5090-vllm: *rtx5090
  rtx 5090-vllm0.36.0: *rtx5090
  RTX 5090: *rtx5090
  RTX 5090-vllm: *rtx5090
  RTX 5090-vllm0.36.0: *rtx5090
  NVIDIA RTX 5090: *rtx5090
  NVIDIA RTX 5090-vllm: *rtx5090
  NVIDIA RTX 5090-vllm0.36.0: *rtx5090
  rtx5090-vllm0.32.0: &rtx5090-vllm0_32_0
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.3.0-rtx5090-vllm0.32.0
    build: {<<: *build, args: {GPU: rtx5090, VARIANT: text, VLLM_VERSION: "0.32.0", BASE: "${BASE_0_32_0:-${BASE:-}}"}}
  RTX5090-vllm0.32.0: *rtx5090-vllm0_32_0
  rtx 5090-vllm0.32.0: *rtx5090-vllm0_32_0
  RTX 5090-vllm0.32.0: *rtx5090-vllm0_32_0
  NVIDIA RTX 5090-vllm0.32.0: *rtx5090-vllm0_32_0
  rtx5090-omni: &rtx5090-omni
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.3.0-rtx5090-omni
    build: {<<: *build, args: {GPU: rtx5090, VARIANT: omni, BASE: "${BASE_0_32_0:-${BASE:-}}"}}
  rtx5090-omni-vllm: *rtx5090-omni
  rtx5090-omni-vllm0.32.0: *rtx5090-omni
  RTX5090-omni: *rtx5090-omni
  RTX5090-omni-vllm: *rtx5090-omni
  RTX5090-omni-vllm0.32.0: *rtx5090-omni
  rtx 5090-omni: *rtx5090-omni
  rtx 5090-omni-vllm: *rtx5090-omni
  rtx 5090-omni-vllm0.32.0: *rtx5090-omni
  RTX 5090-omni: *rtx5090-omni
  RTX 5090-omni-vllm: *rtx5090-omni
  RTX 5090-omni-vllm0.32.0: *rtx5090-omni
  NVIDIA RTX 5090-omni: *rtx5090-omni
  NVIDIA RTX 5090-omni-vllm: *rtx5090-omni
  NVIDIA RTX 5090-omni-vllm0.32.0: *rtx5090-omni
  # END images
