# What compose.yaml's engines extend: one entry for each image, under every usual spelling of its GPU.

x-engine: &engine
  pull_policy: never # it is built here, unless `up --pull missing` fetches it from REGISTRY
  init: true # as process 1, an engine that is still importing would ignore a stop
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
  # The engine takes the first cards that its layout needs, out of those in CUDA_VISIBLE_DEVICES.
  deploy: {resources: {reservations: {devices: [{driver: nvidia, count: all, capabilities: [gpu]}]}}}

x-build: &build {context: .., dockerfile: docker/Dockerfile}

services:
  # BEGIN images: written by `make generate-deploy`
  b200: &b200
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.1.0-b200
    build: {<<: *build, args: {GPU: b200, VARIANT: text, BASE: "${BASE:-vllm/vllm-openai:v0.30.0}"}}
  B200: *b200
  NVIDIA B200: *b200
  b200-omni: &b200-omni
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.1.0-b200-omni
    build: {<<: *build, args: {GPU: b200, VARIANT: omni, BASE: "${BASE:-vllm/vllm-openai:v0.30.0}"}}
  B200-omni: *b200-omni
  NVIDIA B200-omni: *b200-omni
  cpu: &cpu
    <<: *engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.1.0-cpu
    build: {<<: *build, args: {GPU: cpu, VARIANT: text, BASE: "${PYTHON_BASE:-python:3.12-slim-bookworm}", VLLM_FROM: lock}}
  CPU: *cpu
  cpu-omni: &cpu-omni
    <<: *engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.1.0-cpu-omni
    build: {<<: *build, args: {GPU: cpu, VARIANT: omni, BASE: "${PYTHON_BASE:-python:3.12-slim-bookworm}", VLLM_FROM: lock}}
  CPU-omni: *cpu-omni
  h200: &h200
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.1.0-h200
    build: {<<: *build, args: {GPU: h200, VARIANT: text, BASE: "${BASE:-vllm/vllm-openai:v0.30.0}"}}
  h100: *h200
  H100: *h200
  NVIDIA H100: *h200
  H200: *h200
  NVIDIA H200: *h200
  h200-omni: &h200-omni
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.1.0-h200-omni
    build: {<<: *build, args: {GPU: h200, VARIANT: omni, BASE: "${BASE:-vllm/vllm-openai:v0.30.0}"}}
  h100-omni: *h200-omni
  H100-omni: *h200-omni
  NVIDIA H100-omni: *h200-omni
  H200-omni: *h200-omni
  NVIDIA H200-omni: *h200-omni
  rtx5090: &rtx5090
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.1.0-rtx5090
    build: {<<: *build, args: {GPU: rtx5090, VARIANT: text, BASE: "${BASE:-vllm/vllm-openai:v0.30.0}"}}
  RTX5090: *rtx5090
  rtx 5090: *rtx5090
  RTX 5090: *rtx5090
  NVIDIA RTX 5090: *rtx5090
  rtx5090-omni: &rtx5090-omni
    <<: *gpu-engine
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.1.0-rtx5090-omni
    build: {<<: *build, args: {GPU: rtx5090, VARIANT: omni, BASE: "${BASE:-vllm/vllm-openai:v0.30.0}"}}
  RTX5090-omni: *rtx5090-omni
  rtx 5090-omni: *rtx5090-omni
  RTX 5090-omni: *rtx5090-omni
  NVIDIA RTX 5090-omni: *rtx5090-omni
  # END images
