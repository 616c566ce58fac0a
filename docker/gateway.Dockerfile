# The gateway image: Patchbay without an engine.

# BEGIN base: written by `make generate-deploy`
ARG BASE=python:3.12-slim-bookworm
# END base
FROM ${BASE}
WORKDIR /opt/patchbay
ARG UV_SYSTEM_PYTHON=1
ARG UV_BREAK_SYSTEM_PACKAGES=1
ARG UV_NO_CACHE=1
COPY pyproject.toml requirements-dev.txt ./
RUN set -eu; \
    python3 -m pip install --no-cache-dir --break-system-packages "$(grep '^uv==' requirements-dev.txt)"; \
    uv pip install --compile-bytecode --constraints requirements-dev.txt --requirements pyproject.toml; \
    # Python's own images strip the standard library's bytecode.
    python3 -c "import compileall, sysconfig; compileall.compile_dir(sysconfig.get_path('stdlib'), quiet=2)"

COPY . source
RUN set -eu; \
    uv pip install --compile-bytecode --no-deps ./source; \
    install -m 755 source/docker/patchbay-healthy source/docker/with-engine-key /usr/local/bin/; \
    install -d -o 2000 -g 0 -m 775 /data; \
    install -d -o 2000 -g 0 -m 770 /var/lib/engine-key

ENV PATCHBAY_HOME=/data PATCHBAY_STORE=/data/usage.db
VOLUME /data
USER 2000:0
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=10s --start-period=1m CMD ["patchbay-healthy"]
ENTRYPOINT ["patchbay", "gateway", "--host", "0.0.0.0"]
CMD ["--config", "/config/gateway.yaml"]

ARG BASE
ARG REVISION=unknown
# BEGIN labels: written by `make generate-deploy`
LABEL org.opencontainers.image.version="0.3.0"
# END labels
LABEL org.opencontainers.image.title="Patchbay gateway" \
      org.opencontainers.image.description="One OpenAI-compatible endpoint in front of Patchbay's engines" \
      org.opencontainers.image.licenses="Apache-2.0" \
      org.opencontainers.image.revision="${REVISION}" \
      org.opencontainers.image.base.name="${BASE}"
