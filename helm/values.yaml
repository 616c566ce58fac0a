image:
  registry: "" # where `make push` published the images
  tag: "" # the version, without a GPU's name. Default: the chart's
  pullPolicy: IfNotPresent
  pullSecrets: [] # names of Secrets

gpu: "" # b200, rtx5090, h200 or h100

# What to serve. Empty serves the demo, which needs no GPU. An entry takes every key of `engines`, and also:
#   gemma-4: {gpu: b200, gpuCount: 4, checkpoint: /models/gemma-4, revision: main, gateway: {guard: warn}}
#   any-name: {checkpoint: "a hub id or a folder"}
#   your-own: {file: "the text of a recipe, as from --set-file", referenceFile: "the text of its reference"}
recipes: {}

engines:
  replicas: 1
  autoscaling: # through KEDA, which needs `prometheus.url`
    enabled: false
    minReplicas: null # 0 stops an idle model. Default: `replicas`
    maxReplicas: 4
    requestsPerReplica: 32 # queued or in flight
    idleSeconds: 900 # before scaling down
    waitSeconds: 600 # how long a request waits for a scale-up from zero
  vllm: "" # keeps text recipes on an older vLLM. Default: the recipe's, or else the newest
  hubUpdate: 0 # increment to move to the newest Hugging Face commits
  sharePins: true # a model's pods share those commits through a ConfigMap. Needs a Role
  flags: [] # for vLLM
  env: {}
  resources: {} # merged over the chart's
  nodeSelector: {} # replaces the chart's
  tolerations: [] # added to the chart's
  cacheSize: "" # default: sized for the recipe's weights
  spreadOver: [] # node labels to spread a model's replicas over, such as `kubernetes.io/hostname`
  spreadStrictly: false # leave a pod pending rather than spread unevenly
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  extraVolumes: []
  extraVolumeMounts: [] # in the engine's container
  extraContainers: []
  initContainers: []
  podSpec: {} # merged into the pod, as for runtimeClassName or affinity. Its lists are added to the chart's

commonLabels: {} # on every object and pod
serviceAccount: # of every pod. Default: the namespace's
  create: false
  name: "" # with `create`, the default is RELEASE-pods
  annotations: {}
  mountToken: false # in every container. The init container for `sharePins` always has one

startupSeconds: 10800 # allowed for download, load and compilation
drainSeconds: 120 # allowed for streams to finish when a pod stops

cache: # downloads and compiled kernels. Default: a claim for each pod
  storageClass: ""
  existingClaim: "" # one ReadWriteMany claim for all
  ephemeral: false # an emptyDir
weights: # weights that you already have
  existingClaim: "" # mounted read-only at /models
  hubCache: false # the claim holds a Hugging Face hub cache
  offline: false

hubToken:
  value: "" # kept across upgrades
  existingSecret: "" # with the key `token`
apiKeys: # default: one is generated, and kept across upgrades
  keys: {} # by name, as in the gateway's configuration
  existingSecret: "" # with the key `keys`, a keys file
engineKey: # authenticates the gateway to the engines. Default: one is generated, and kept
  existingSecret: "" # with the key `key`

check: # `patchbay check` on a CPU node, before an install or upgrade claims a GPU
  enabled: false
  allowUnknown: true # continue when the check is inconclusive
  priorityClassName: ""
  podSpec: {}

gateway:
  replicas: 2
  config: {} # merged into the gateway's configuration
  service:
    type: ClusterIP
    port: 8000
    tls: "" # for a NodePort or a LoadBalancer: `external` if TLS ends in front of it, or `none`
    annotations: {}
  resources: {requests: {cpu: 250m, memory: 256Mi}} # a memory limit lowers the gateway's `buffered-mib` to fit
  spreadOver: [kubernetes.io/hostname]
  spreadStrictly: false
  priorityClassName: ""
  podLabels: {}
  podAnnotations: {}
  extraVolumes: []
  extraVolumeMounts: []
  extraContainers: []
  initContainers: []
  podSpec: {}

store: # the Valkey in which gateway pods share limits, budgets and usage. Default: the chart starts one
  url: "" # yours, as `valkey://:PASSWORD@HOST:PORT`
  existingSecret: "" # with the key `url`
  valkey:
    enabled: null # default: unless another store is given
    image: docker.io/valkey/valkey:9.1
    existingSecret: "" # with the key `password`, in letters and digits. Default: one is generated, and kept
    size: 8Gi
    storageClass: ""
    resources: {requests: {cpu: 100m, memory: 256Mi}}
    priorityClassName: ""
    podSpec: {}

networkPolicy:
  enabled: true
  gatewayFrom: [] # the peers that may reach the gateway. Default: any
ingress:
  enabled: false
  host: ""
  className: ""
  tlsSecret: "" # the host's certificate
  tls: "" # with no `tlsSecret`: `controller` for its default certificate, `external` if TLS ends in front of it, or `none`
  annotations: {}
serviceMonitor:
  enabled: false
  labels: {}
  endpoint: {} # merged into its endpoint, as for interval. An authorization replaces the generated metrics key
prometheus: # the Prometheus that scrapes the gateway, for autoscaling and alerts
  url: "" # its address, for KEDA
  labels: {} # labels that select only this release's gateways. Default: the ServiceMonitor's `namespace` and `service`
  trigger: {} # merged into KEDA's triggers, as for authenticationRef
alerts: # a PrometheusRule
  enabled: false
  labels: {} # on the object, for Prometheus's ruleSelector
  ruleLabels: {} # on each alert
  disabled: [] # names of alerts
  errorRatio: 0.05
  firstTokenSeconds: 10
dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}
