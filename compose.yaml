# docker compose up                              the demo model, with no GPU
# GPU=h200 docker compose --profile gemma-4 up   a recipe, on GPUs
# CHECKPOINT=ORG/MODEL docker compose --profile checkpoint up
#
# .env.example lists the settings, and docs/docker.md explains them. Needs Compose 2.29 or later.
name: patchbay

x-config-folder: &config-folder {type: bind, source: "${CONFIG_DIR:-./docker/local}", target: /config, read_only: true}
x-cache: &cache ${CACHE_DIR:-cache}:/cache
x-weights: &weights ${WEIGHTS_DIR:-no-weights}:/models:ro

services:
  gateway:
    # BEGIN image: written by `make generate-deploy`
    image: ${REGISTRY:+${REGISTRY:-}/}patchbay:0.3.0-gateway
    build: {context: ., dockerfile: docker/gateway.Dockerfile, args: {BASE: "${PYTHON_BASE:-python:3.12-slim-bookworm}"}}
    # END image
    pull_policy: never
    entrypoint: [with-engine-key, PATCHBAY_ENGINE_KEY, patchbay, gateway, --host, 0.0.0.0]
    command: [--config, "${GATEWAY_CONFIG:-/etc/patchbay/gateway.yaml}"]
    ports: ["${BIND:-127.0.0.1}:${PORT:-8000}:8000"]
    environment:
      PATCHBAY_API_KEYS: ${PATCHBAY_API_KEYS:-}
      PATCHBAY_API_KEYS_FILE: ${PATCHBAY_API_KEYS_FILE:-}
      # The gateway may run without keys only while neither BIND nor a keys file is set.
      PATCHBAY_ALLOW_ANONYMOUS: ${PATCHBAY_ALLOW_ANONYMOUS:-${BIND:+not-}${PATCHBAY_API_KEYS_FILE:+not-}true}
      PATCHBAY_STORE: ${PATCHBAY_STORE:-/data/usage.db}
      PATCHBAY_CORS_ORIGINS: ${PATCHBAY_CORS_ORIGINS:-}
      PATCHBAY_ALLOWED_HOSTS: ${PATCHBAY_ALLOWED_HOSTS:-}
      PATCHBAY_METRICS_KEY: ${PATCHBAY_METRICS_KEY:-}
    labels:
      # These make `up` replace the container when its configuration changes.
      patchbay.recipe: ${RECIPE:-}
      patchbay.checkpoint: ${CHECKPOINT:-} ${CHECKPOINT_NAME:-}
    configs: [{source: gateway, target: /etc/patchbay/gateway.yaml}]
    # With --scale, all gateways keep usage and budgets in the one ledger on `usage`.
    volumes: [*config-folder, usage:/data, engine-key:/var/lib/engine-key]
    networks: [default, store]
    depends_on: {valkey: {condition: service_started, required: false}} # so that Valkey stops after the gateway's last write
    # Healthy once a model is served, so that `up --wait` returns when a request would be answered.
    healthcheck: {test: [CMD, patchbay-healthy, /ready], interval: 5s, timeout: 10s, start_period: 3h}
    restart: unless-stopped
    stop_grace_period: 135s
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  # With PATCHBAY_STORE=valkey://valkey, scaled gateways also share rate and concurrency limits.
  valkey:
    image: ${VALKEY_IMAGE:-docker.io/valkey/valkey:9.1}
    profiles: [valkey]
    # It has no password: only gateways are on its network.
    command: [valkey-server, --dir, /data, --appendonly, "yes", --protected-mode, "no"]
    user: valkey
    volumes: [valkey:/data]
    networks: [store]
    healthcheck: {test: [CMD, valkey-cli, ping], interval: 5s}
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  # Your own recipe: RECIPE=NAME serves NAME.yaml from CONFIG_DIR.
  custom:
    extends:
      file: docker/engines.yaml
      service: "${GPU:-h200}${CUSTOM_OMNI:+-omni}-vllm${CUSTOM_VLLM:-${PATCHBAY_VLLM:-}}"
    profiles: [custom]
    command: '"/config/${RECIPE:-RECIPE-is-not-set}.yaml" ${CUSTOM_ARGS:-}'
    environment: ["CUDA_VISIBLE_DEVICES${CUSTOM_GPUS:+=${CUSTOM_GPUS:-}}", "PATCHBAY_VLLM=${CUSTOM_VLLM:-${PATCHBAY_VLLM:-}}"]
    volumes: [*cache, *weights, *config-folder]
    networks: {default: {aliases: [custom.patchbay.internal]}}

  # A checkpoint with no recipe: CHECKPOINT is a hub id, or a folder under /models.
  checkpoint:
    extends: {file: docker/engines.yaml, service: "${GPU:-h200}-vllm${CHECKPOINT_VLLM:-${PATCHBAY_VLLM:-}}"}
    profiles: [checkpoint]
    # CHECKPOINT goes here because Compose splits `command` into words, but not list items.
    entrypoint: [with-engine-key, VLLM_API_KEY, patchbay, serve, "${CHECKPOINT:-/CHECKPOINT-is-not-set}"]
    command: '${CHECKPOINT_NAME:+"--name=${CHECKPOINT_NAME:-}"} ${CHECKPOINT_ARGS:-}'
    environment:
      - CUDA_VISIBLE_DEVICES${CHECKPOINT_GPUS:+=${CHECKPOINT_GPUS:-}}
      - PATCHBAY_VLLM=${CHECKPOINT_VLLM:-${PATCHBAY_VLLM:-}}
    volumes: [*cache, *weights]
    networks: {default: {aliases: [checkpoint.patchbay.internal]}}

  # The empty profile is the active one when no other is named.
  # BEGIN engines: written by `make generate-deploy`
  demo:
    extends: {file: docker/engines.yaml, service: "cpu-vllm${DEMO_VLLM:-${PATCHBAY_VLLM:-}}"}
    profiles: ["", "demo"]
    command: demo ${DEMO_ARGS:-}
    environment: ["PATCHBAY_VLLM=${DEMO_VLLM:-${PATCHBAY_VLLM:-}}"]
    volumes: [*cache, *weights]
    networks: {default: {aliases: [demo.patchbay.internal]}}
  gemma-4:
    extends: {file: docker/engines.yaml, service: "${GPU:-h200}-vllm${GEMMA_4_VLLM:-${PATCHBAY_VLLM:-}}"}
    profiles: ["gemma-4"]
    command: gemma-4 ${GEMMA_4_ARGS:-}
    environment: ["CUDA_VISIBLE_DEVICES${GEMMA_4_GPUS:+=${GEMMA_4_GPUS:-}}", "PATCHBAY_VLLM=${GEMMA_4_VLLM:-${PATCHBAY_VLLM:-}}"]
    volumes: [*cache, *weights]
    networks: {default: {aliases: [gemma-4.patchbay.internal]}}
  gemma-4-mtp:
    extends: {file: docker/engines.yaml, service: "${GPU:-h200}-vllm${GEMMA_4_MTP_VLLM:-${PATCHBAY_VLLM:-}}"}
    profiles: ["gemma-4-mtp"]
    command: gemma-4-mtp ${GEMMA_4_MTP_ARGS:-}
    environment: ["CUDA_VISIBLE_DEVICES${GEMMA_4_MTP_GPUS:+=${GEMMA_4_MTP_GPUS:-}}", "PATCHBAY_VLLM=${GEMMA_4_MTP_VLLM:-${PATCHBAY_VLLM:-}}"]
    volumes: [*cache, *weights]
    networks: {default: {aliases: [gemma-4-mtp.patchbay.internal]}}
  glm-5.3:
    extends: {file: docker/engines.yaml, service: "${GPU:-h200}-vllm${GLM_5_3_VLLM:-${PATCHBAY_VLLM:-}}"}
    profiles: ["glm-5.3"]
    command: glm-5.3 ${GLM_5_3_ARGS:-}
    environment: ["CUDA_VISIBLE_DEVICES${GLM_5_3_GPUS:+=${GLM_5_3_GPUS:-}}", "PATCHBAY_VLLM=${GLM_5_3_VLLM:-${PATCHBAY_VLLM:-}}"]
    volumes: [*cache, *weights]
    networks: {default: {aliases: [glm-5.3.patchbay.internal]}}
  glm-5.3-fp8:
    extends: {file: docker/engines.yaml, service: "${GPU:-h200}-vllm${GLM_5_3_FP8_VLLM:-${PATCHBAY_VLLM:-}}"}
    profiles: ["glm-5.3-fp8"]
    command: glm-5.3-fp8 ${GLM_5_3_FP8_ARGS:-}
    environment: ["CUDA_VISIBLE_DEVICES${GLM_5_3_FP8_GPUS:+=${GLM_5_3_FP8_GPUS:-}}", "PATCHBAY_VLLM=${GLM_5_3_FP8_VLLM:-${PATCHBAY_VLLM:-}}"]
    volumes: [*cache, *weights]
    networks: {default: {aliases: [glm-5.3-fp8.patchbay.internal]}}
  llama-4:
    extends: {file: docker/engines.yaml, service: "${GPU:-h200}-vllm${LLAMA_4_VLLM:-${PATCHBAY_VLLM:-}}"}
    profiles: ["llama-4"]
    command: llama-4 ${LLAMA_4_ARGS:-}
    environment: ["CUDA_VISIBLE_DEVICES${LLAMA_4_GPUS:+=${LLAMA_4_GPUS:-}}", "PATCHBAY_VLLM=${LLAMA_4_VLLM:-${PATCHBAY_VLLM:-}}"]
    volumes: [*cache, *weights]
    networks: {default: {aliases: [llama-4.patchbay.internal]}}
  llama-4-fp8:
    extends: {file: docker/engines.yaml, service: "${GPU:-h200}-vllm${LLAMA_4_FP8_VLLM:-${PATCHBAY_VLLM:-}}"}
    profiles: ["llama-4-fp8"]
    command: llama-4-fp8 ${LLAMA_4_FP8_ARGS:-}
    environment: ["CUDA_VISIBLE_DEVICES${LLAMA_4_FP8_GPUS:+=${LLAMA_4_FP8_GPUS:-}}", "PATCHBAY_VLLM=${LLAMA_4_FP8_VLLM:-${PATCHBAY_VLLM:-}}"]
    volumes: [*cache, *weights]
    networks: {default: {aliases: [llama-4-fp8.patchbay.internal]}}
  llama-4-int4:
    extends: {file: docker/engines.yaml, service: "${GPU:-h200}-vllm${LLAMA_4_INT4_VLLM:-${PATCHBAY_VLLM:-}}"}
    profiles: ["llama-4-int4"]
    command: llama-4-int4 ${LLAMA_4_INT4_ARGS:-}
    environment: ["CUDA_VISIBLE_DEVICES${LLAMA_4_INT4_GPUS:+=${LLAMA_4_INT4_GPUS:-}}", "PATCHBAY_VLLM=${LLAMA_4_INT4_VLLM:-${PATCHBAY_VLLM:-}}"]
    volumes: [*cache, *weights]
    networks: {default: {aliases: [llama-4-int4.patchbay.internal]}}
  nemotron-3:
    extends: {file: docker/engines.yaml, service: "${GPU:-h200}-vllm${NEMOTRON_3_VLLM:-${PATCHBAY_VLLM:-}}"}
    profiles: ["nemotron-3"]
    command: nemotron-3 ${NEMOTRON_3_ARGS:-}
    environment: ["CUDA_VISIBLE_DEVICES${NEMOTRON_3_GPUS:+=${NEMOTRON_3_GPUS:-}}", "PATCHBAY_VLLM=${NEMOTRON_3_VLLM:-${PATCHBAY_VLLM:-}}"]
    volumes: [*cache, *weights]
    networks: {default: {aliases: [nemotron-3.patchbay.internal]}}
  qwen3-omni:
    extends: {file: docker/engines.yaml, service: "${GPU:-h200}-omni"}
    profiles: ["qwen3-omni"]
    command: qwen3-omni ${QWEN3_OMNI_ARGS:-}
    environment: ["CUDA_VISIBLE_DEVICES${QWEN3_OMNI_GPUS:+=${QWEN3_OMNI_GPUS:-}}"]
    volumes: [*cache, *weights]
    networks: {default: {aliases: [qwen3-omni.patchbay.internal]}}
  qwen3-omni-bf16:
    extends: {file: docker/engines.yaml, service: "${GPU:-h200}-omni"}
    profiles: ["qwen3-omni-bf16"]
    command: qwen3-omni-bf16 ${QWEN3_OMNI_BF16_ARGS:-}
    environment: ["CUDA_VISIBLE_DEVICES${QWEN3_OMNI_BF16_GPUS:+=${QWEN3_OMNI_BF16_GPUS:-}}"]
    volumes: [*cache, *weights]
    networks: {default: {aliases: [qwen3-omni-bf16.patchbay.internal]}}
  qwen3.6:
    extends: {file: docker/engines.yaml, service: "${GPU:-h200}-vllm${QWEN3_6_VLLM:-${PATCHBAY_VLLM:-}}"}
    profiles: ["qwen3.6"]
    command: qwen3.6 ${QWEN3_6_ARGS:-}
    environment: ["CUDA_VISIBLE_DEVICES${QWEN3_6_GPUS:+=${QWEN3_6_GPUS:-}}", "PATCHBAY_VLLM=${QWEN3_6_VLLM:-${PATCHBAY_VLLM:-}}"]
    volumes: [*cache, *weights]
    networks: {default: {aliases: [qwen3.6.patchbay.internal]}}
  # END engines

configs:
  gateway:
    # A name has an address only while its engine runs. The final dot keeps the host's search domains out of it.
    # CHECKPOINT goes into block scalars, in which no character is special.
    content: |
      models:
        ${RECIPE:+"${RECIPE:-}":}
          ${RECIPE:+recipe: "/config/${RECIPE:-}.yaml"}
          ${RECIPE:+replicas: "dns+http://custom.patchbay.internal.:8000"}
        ${CHECKPOINT:+? |-}
          ${CHECKPOINT:+${CHECKPOINT_NAME:-${CHECKPOINT:-}}}
        ${CHECKPOINT:+:}
          ${CHECKPOINT:+replicas: "dns+http://checkpoint.patchbay.internal.:8000"}
          # BEGIN answers: written by `make generate-deploy`
          ${CHECKPOINT:+known-answers:}
          ${CHECKPOINT:+  max-tokens: 256}
          ${CHECKPOINT:+  prompts:}
          ${CHECKPOINT:+  - ask: What is the capital of France? Answer in one word.}
          ${CHECKPOINT:+    expect: Paris}
          ${CHECKPOINT:+  - ask: What is the capital of Japan? Answer in one word.}
          ${CHECKPOINT:+    expect: Tokyo}
          ${CHECKPOINT:+  - ask: What is the capital of Italy? Answer in one word.}
          ${CHECKPOINT:+    expect: Rome}
          # END answers
          ${CHECKPOINT:+aliases: |-}
            ${CHECKPOINT:-}
        # BEGIN models: written by `make generate-deploy`
        demo: {recipe: demo, replicas: "dns+http://demo.patchbay.internal.:8000"}
        gemma-4: {recipe: gemma-4, replicas: "dns+http://gemma-4.patchbay.internal.:8000"}
        gemma-4-mtp: {recipe: gemma-4-mtp, replicas: "dns+http://gemma-4-mtp.patchbay.internal.:8000"}
        glm-5.3: {recipe: glm-5.3, replicas: "dns+http://glm-5.3.patchbay.internal.:8000"}
        glm-5.3-fp8: {recipe: glm-5.3-fp8, replicas: "dns+http://glm-5.3-fp8.patchbay.internal.:8000"}
        llama-4: {recipe: llama-4, replicas: "dns+http://llama-4.patchbay.internal.:8000"}
        llama-4-fp8: {recipe: llama-4-fp8, replicas: "dns+http://llama-4-fp8.patchbay.internal.:8000"}
        llama-4-int4: {recipe: llama-4-int4, replicas: "dns+http://llama-4-int4.patchbay.internal.:8000"}
        nemotron-3: {recipe: nemotron-3, replicas: "dns+http://nemotron-3.patchbay.internal.:8000"}
        qwen3-omni: {recipe: qwen3-omni, replicas: "dns+http://qwen3-omni.patchbay.internal.:8000"}
        qwen3-omni-bf16: {recipe: qwen3-omni-bf16, replicas: "dns+http://qwen3-omni-bf16.patchbay.internal.:8000"}
        qwen3.6: {recipe: qwen3.6, replicas: "dns+http://qwen3.6.patchbay.internal.:8000"}
        # END models

networks:
  store: {internal: true}

volumes:
  cache:
  engine-key:
  no-weights:
  usage:
  valkey:
