# The engine images. `make image` and Compose pass these arguments. Needs BuildKit.

ARG GPU=h200
ARG VARIANT=text
# Default: the variant's own release, or for a text image whichever pinned one BASE has.
ARG VLLM_VERSION
# Default: upstream's image of that release.
ARG BASE
# `base` where the base has vLLM, `lock` where it has only Python.
ARG VLLM_FROM=base
# The label's value when the base decides the release, since a LABEL cannot read the base's files.
ARG UNKNOWN_RELEASE=${BASE:+"shown by: patchbay verify"}

# BEGIN bases: written by `make generate-deploy`
FROM ${BASE:-vllm/vllm-openai:v0.36.0} AS text-vllm0.36.0
ARG BASE
LABEL org.opencontainers.image.base.name="${BASE:-vllm/vllm-openai:v0.36.0}" \
      patchbay.pin.vllm="0.36.0" patchbay.pin.vllm-omni=""
FROM ${BASE:-vllm/vllm-openai:v0.32.0} AS text-vllm0.32.0
ARG BASE
LABEL org.opencontainers.image.base.name="${BASE:-vllm/vllm-openai:v0.32.0}" \
      patchbay.pin.vllm="0.32.0" patchbay.pin.vllm-omni=""
FROM ${BASE:-vllm/vllm-openai:v0.32.0} AS omni-vllm0.32.0
ARG BASE
LABEL org.opencontainers.image.base.name="${BASE:-vllm/vllm-openai:v0.32.0}" \
      patchbay.pin.vllm="0.32.0" patchbay.pin.vllm-omni="0.32.0rc1"
FROM text-vllm0.36.0 AS text-vllm
ARG UNKNOWN_RELEASE
LABEL patchbay.pin.vllm="${UNKNOWN_RELEASE:-0.36.0}"
FROM omni-vllm0.32.0 AS omni-vllm
# END bases


FROM ${VARIANT}-vllm${VLLM_VERSION} AS base
# Some stages above declare this argument. Builds share a layer only if they have the same arguments.
ARG UNKNOWN_RELEASE
USER root


# A separate stage, so that builds that resolve to the same release share layers, whatever their arguments.
FROM base AS release
ARG VARIANT
ARG VLLM_VERSION
ARG VLLM_FROM
# BEGIN releases: written by `make generate-deploy`
ARG TEXT_RELEASES="0.36.0 0.32.0"
ARG OMNI_RELEASES="0.32.0"
# END releases
RUN --mount=source=configs/engine,target=/mnt/engine --mount=source=docker/choose-release.sh,target=/mnt/choose.sh \
    sh /mnt/choose.sh /mnt/engine /release


# The slow layers come first, and depend on the base and the lock alone.
FROM base AS upstream
WORKDIR /opt/patchbay
ARG VLLM_FROM
ARG UV_BREAK_SYSTEM_PACKAGES=1
ARG UV_NO_CACHE=1
RUN --mount=from=release,source=/release,target=/mnt/release set -eu; \
    # A path works for both the system's Python and a virtual environment.
    export UV_PYTHON="$(command -v python3)"; \
    command -v uv || python3 -m pip install --no-cache-dir --break-system-packages uv; \
    if [ "${VLLM_FROM}" = lock ]; then uv pip install --no-deps --requirements /mnt/release/text.txt; fi; \
    # The image's user cannot write bytecode. Some packages ship files that do not compile, so the status is ignored.
    python3 -c "import compileall, sysconfig; \
[compileall.compile_dir(sysconfig.get_path(name), quiet=2, workers=0) for name in ('stdlib', 'purelib')]"


FROM upstream AS text


FROM upstream AS omni
RUN --mount=from=release,source=/release,target=/mnt/release --mount=source=docker/add-omni.sh,target=/mnt/add-omni.sh \
    --mount=source=docker/constraints.py,target=/mnt/constraints.py \
    sh /mnt/add-omni.sh /mnt/release/text.txt /mnt/release/omni.txt


FROM ${VARIANT} AS engine
# For the tests, which build many images: the one probe to run. Empty runs them all.
ARG PROBE=
ENV PATCHBAY_ENGINE_PYTHON=python3
RUN --mount=from=release,source=/release,target=/mnt/release --mount=target=/mnt/source set -eu; \
    export HOME=/tmp/build XDG_CACHE_HOME=/tmp/build TMPDIR=/tmp/build; mkdir /tmp/build; \
    export UV_PYTHON="$(command -v python3)" UV_BREAK_SYSTEM_PACKAGES=1 UV_NO_CACHE=1; \
    uv pip list --format freeze > /tmp/build/base.txt; \
    python3 /mnt/source/docker/constraints.py /tmp/build/base.txt /mnt/release/text.txt > /tmp/build/constraints.txt; \
    uv pip install --compile-bytecode --constraints /tmp/build/constraints.txt /mnt/source; \
    install -m 755 /mnt/source/docker/patchbay-healthy /mnt/source/docker/with-engine-key /usr/local/bin/; \
    patchbay patches apply; \
    patchbay verify ${PROBE:+--probe "${PROBE}"}; \
    id 2000 >/dev/null 2>&1 || useradd --uid 2000 --gid 0 --no-create-home --home-dir /cache patchbay; \
    install -d -o 2000 -g 0 -m 775 /cache "${PWD}"; \
    install -d -o 2000 -g 0 -m 770 /var/lib/engine-key; \
    rm -rf /tmp/build

# Every cache is on one volume. HOME catches those that have no variable here, such as DeepGEMM's and TileLang's.
ENV HOME=/cache \
    XDG_CACHE_HOME=/cache/.cache \
    HF_HOME=/cache/huggingface \
    VLLM_CACHE_ROOT=/cache/vllm \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    TRITON_CACHE_DIR=/cache/triton \
    FLASHINFER_WORKSPACE_BASE=/cache \
    CUDA_CACHE_PATH=/cache/cuda \
    CUDA_CACHE_MAXSIZE=4294967296 \
    # Packages are never imported from the volume.
    PYTHONNOUSERSITE=1 \
    # torch looks up the user's name, which an arbitrary UID lacks.
    USER=patchbay \
    PATCHBAY_ENGINE_HOST=0.0.0.0
USER 2000:0
VOLUME /cache
EXPOSE 8000
# A first start downloads and compiles. The container turns healthy as soon as the engine answers.
HEALTHCHECK --interval=10s --timeout=10s --start-period=3h CMD ["patchbay-healthy"]
ENTRYPOINT ["patchbay", "serve"]
CMD ["--help"]


# One stage for each GPU. configs/gpus/ and configs/engine/defaults.yaml give the reason for each value.
# BEGIN presets: written by `make generate-deploy`
FROM engine AS b200
ENV PATCHBAY_GPU="b200" \
    VLLM_NO_USAGE_STATS="1" \
    DO_NOT_TRACK="1" \
    VLLM_MEDIA_URL_ALLOW_REDIRECTS="0" \
    FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="1" \
    VLLM_USE_FLASHINFER_MOE_FP4="1" \
    TORCH_CUDA_ARCH_LIST="10.0a" \
    FLASHINFER_CUDA_ARCH_LIST="10.0a" \
    MAX_JOBS="8" \
    FLASHINFER_NVCC_THREADS="1"
FROM engine AS cpu
ENV PATCHBAY_GPU="cpu" \
    VLLM_NO_USAGE_STATS="1" \
    DO_NOT_TRACK="1" \
    VLLM_MEDIA_URL_ALLOW_REDIRECTS="0" \
    FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="1" \
    PATCHBAY_CPU_PLATFORM="1" \
    CUDA_VISIBLE_DEVICES="-1" \
    VLLM_HOST_IP="127.0.0.1" \
    GLOO_SOCKET_IFNAME="lo" \
    VLLM_CPU_OMP_THREADS_BIND="nobind" \
    OMP_WAIT_POLICY="PASSIVE" \
    VLLM_ENABLE_V1_MULTIPROCESSING="0" \
    HUMMING_DISABLE_PARALLEL_BUILD="1"
FROM engine AS h200
ENV PATCHBAY_GPU="h200" \
    VLLM_NO_USAGE_STATS="1" \
    DO_NOT_TRACK="1" \
    VLLM_MEDIA_URL_ALLOW_REDIRECTS="0" \
    FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="1" \
    TORCH_CUDA_ARCH_LIST="9.0a" \
    FLASHINFER_CUDA_ARCH_LIST="9.0a" \
    MAX_JOBS="8" \
    FLASHINFER_NVCC_THREADS="1"
FROM engine AS rtx5090
ENV PATCHBAY_GPU="rtx5090" \
    VLLM_NO_USAGE_STATS="1" \
    DO_NOT_TRACK="1" \
    VLLM_MEDIA_URL_ALLOW_REDIRECTS="0" \
    FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED="1" \
    VLLM_USE_FLASHINFER_MOE_FP4="1" \
    TORCH_CUDA_ARCH_LIST="12.0a" \
    FLASHINFER_CUDA_ARCH_LIST="12.0f" \
    MAX_JOBS="4" \
    FLASHINFER_NVCC_THREADS="1" \
    NVIDIA_DISABLE_REQUIRE="1"
# END presets


FROM ${GPU}
ARG GPU
ARG VARIANT
ARG REVISION=unknown
ARG PATCHES="listed by: patchbay patches list"
# BEGIN labels: written by `make generate-deploy`
LABEL org.opencontainers.image.version="0.3.0"
# END labels
LABEL org.opencontainers.image.title="Patchbay engine" \
      org.opencontainers.image.description="vLLM with Patchbay's patches and presets" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.revision="${REVISION}" \
      patchbay.gpu="${GPU}" \
      patchbay.variant="${VARIANT}" \
      patchbay.patches="${PATCHES}"
