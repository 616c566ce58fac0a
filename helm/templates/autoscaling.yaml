{{/* (list $ NAME QUERY THRESHOLD) */}}
{{- define "patchbay.trigger" -}}
type: prometheus
name: {{ index . 1 }}
metricType: AverageValue
metadata:
  serverAddress: {{ required "prometheus.url: autoscaling needs the address at which KEDA reaches Prometheus" ((first .).Values.prometheus).url | trimSuffix "/" | quote }}
  query: {{ index . 2 | toJson }}
  threshold: {{ last . | int | quote }}
  {{- /* Otherwise KEDA treats missing metrics as zero load, and stops every engine. On an error it changes nothing. */}}
  ignoreNullValues: "false"
{{- end }}

{{- range $engine := include "patchbay.engines" . | fromJsonArray }}
{{- with .autoscaling }}
{{- $load := printf "avg_over_time(%s[1m:10s])" (include "patchbay.loadQuery" (list $ $engine)) }}
{{- $triggers := list (list $ "load" $load .requestsPerReplica) }}
{{- if .toZero }}{{ $triggers = append $triggers (list $ "in-use" (include "patchbay.inUseQuery" (list $ $engine)) 1) }}{{ end }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ $engine.name }}
  labels: {{- include "patchbay.labels" (list $ "engine") | nindent 4 }}
spec:
  {{- if gt (int $engine.nodes) 1 }}
  scaleTargetRef: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: {{ $engine.name }}}
  {{- else }}
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $engine.name }}}
  {{- end }}
  minReplicaCount: {{ int .minReplicas }}
  maxReplicaCount: {{ int .maxReplicas }}
  {{- if .toZero }}
  pollingInterval: 5
  cooldownPeriod: {{ int .idleSeconds }}
  {{- /* Gives the first pod time to fill its cache. */}}
  initialCooldownPeriod: {{ int .idleSeconds }}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      {{- /* Scale down slowly, since an engine takes minutes to start. Kubernetes limits the window to an hour. */}}
      behavior: {scaleDown: {stabilizationWindowSeconds: {{ min .idleSeconds 3600 }}}}
  triggers:
    {{- range $triggers }}
    - {{ include "patchbay.merge" (list (include "patchbay.trigger" .) ($.Values.prometheus).trigger) | nindent 6 }}
    {{- end }}
{{- end }}
{{- end }}
