image: {registry: registry.example.com/team, pullSecrets: [registry-login]}
gpu: h200
recipes:
  gemma-4: {replicas: 2, checkpoint: /models/gemma-4}
  glm-5.3: {gpuCount: 4, flags: [--max-num-seqs, 16]}
  qwen3-omni: {}
weights: {existingClaim: models, offline: true}
check: {enabled: true}
ingress: {enabled: true, host: llm.example.com, className: nginx, tlsSecret: tls}
serviceMonitor: {enabled: true}
