#!/bin/sh
# choose-release.sh CONFIGS OUT: determines the image's vLLM release, and copies that release's locks to OUT.
# It reads the Dockerfile's arguments from the environment.
set -eu

if [ "${VARIANT}" = omni ]; then pinned=${OMNI_RELEASES}; else pinned=${TEXT_RELEASES}; fi
allowed=${VLLM_VERSION:-${pinned}}
if [ "${VLLM_FROM}" = lock ]; then
    found=${allowed%% *}
else
    found=$(python3 -c "from importlib.metadata import distributions
print(*[vllm.version for vllm in distributions(name='vllm')][:1])")
fi

for release in ${allowed}; do
    if [ "${found%%+*}" = "${release}" ]; then
        mkdir "$2"
        exec cp "$1/vllm-${release}"/*.txt "$2"
    fi
done
wanted=$(echo "${allowed}" | sed 's/ / or /g')
variable=BASE_$(echo "${allowed%% *}" | tr . _)
echo "The base image has vLLM ${found:-nowhere}, but the patches are for ${wanted} in this ${VARIANT} image." \
    "Give make or Compose another base as ${variable}." >&2
exit 1
