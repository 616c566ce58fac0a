{{- range $engine := include "patchbay.engines" . | fromJsonArray }}
{{- $selector := include "patchbay.engineSelector" (list $ $engine) }}
{{- $service := include "patchbay.name" (list $ (print .key "-engines")) }}
{{- /* An upgrade must not reset the replica count that KEDA has set. */}}
{{- $replicas := empty .autoscaling | ternary (printf "replicas: %d" (int .replicas)) "" }}
---
{{- if gt (int .nodes) 1 }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: {{ .name }}
  labels: {{- include "patchbay.labels" (list $ "engine") | nindent 4 }}
spec:
  {{- $replicas | nindent 2 }}
  startupPolicy: LeaderCreated
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxUnavailable: 1, maxSurge: 0}
  leaderWorkerTemplate:
    size: {{ int .nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {{- include "patchbay.engineTemplate" (list $ $engine "leader") | nindent 6 }}
    workerTemplate: {{- include "patchbay.engineTemplate" (list $ $engine "worker") | nindent 6 }}
    {{- include "patchbay.cacheClaims" (list $ $engine) | nindent 4 }}
{{- else }}
{{- /* A StatefulSet stops a pod before it starts the replacement, which therefore needs no spare GPU and keeps the cache. */}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .name }}
  labels: {{- include "patchbay.labels" (list $ "engine") | nindent 4 }}
spec:
  {{- $replicas | nindent 2 }}
  serviceName: {{ $service }}
  podManagementPolicy: Parallel
  updateStrategy: {type: RollingUpdate}
  {{- /* Time for the gateway to discover a new pod and run its known-answer check, before the next one stops. */}}
  minReadySeconds: {{ include "patchbay.enginePreStopSeconds" $ }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template: {{- include "patchbay.engineTemplate" (list $ $engine "leader") | nindent 4 }}
  {{- include "patchbay.cacheClaims" (list $ $engine) | nindent 2 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $service }}
  labels: {{- include "patchbay.labels" (list $ "engine") | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "patchbay.roleSelector" (list $ $engine "leader") | nindent 4 }}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .name }}
  labels: {{- include "patchbay.labels" (list $ "engine") | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- if $.Values.networkPolicy.enabled }}
---
{{- /* An engine accepts traffic only from the gateway, and from its own pods on other nodes. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .name }}
  labels: {{- include "patchbay.labels" (list $ "engine") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "patchbay.selector" (list $ "gateway") | nindent 14 }}
      ports: [{port: 8000, protocol: TCP}]
    {{- if gt (int .nodes) 1 }}
    - from:
        - podSelector:
            matchLabels: {{- $selector | nindent 14 }}
    {{- end }}
{{- end }}
{{- end }}
