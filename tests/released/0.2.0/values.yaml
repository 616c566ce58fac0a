image: {registry: registry.example.com/team, pullSecrets: [registry-login]}
gpu: h200
recipes:
  gemma-4: {autoscaling: {enabled: true, minReplicas: 0, maxReplicas: 3}}
  glm-5.3: {gpuCount: 4, vllm: 0.30.0}
  qwen3-omni: {}
engines: {spreadOver: [topology.kubernetes.io/zone], podLabels: {team: search}}
apiKeys: {keys: {ops: {key: sk-example-ops, admin: true, tokens-per-month: 1000000}}}
store: {valkey: {enabled: true, size: 16Gi}}
ingress: {enabled: true, host: llm.example.com, className: nginx, tlsSecret: tls}
serviceMonitor: {enabled: true}
prometheus: {url: "http://prometheus.monitoring:9090"}
alerts: {enabled: true}
dashboard: {enabled: true}
