apiVersion: v2
name: patchbay
description: Quantized mixture-of-experts models on vLLM, behind one OpenAI-compatible endpoint
type: application
kubeVersion: ">=1.27.0-0"
# BEGIN version: written by `make generate-deploy`
version: 0.3.0
appVersion: "0.3.0"
# END version
