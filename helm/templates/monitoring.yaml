{{- $labels := include "patchbay.labels" (list . "gateway") }}
{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "patchbay.name" (list . "gateway") }}
  labels: {{- include "patchbay.merge" (list $labels .Values.serviceMonitor.labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "patchbay.selector" (list . "gateway") | nindent 6 }}
  {{- $endpoint := dict "port" "http" "path" "/metrics" }}
  {{- if include "patchbay.hasMetricsKey" . }}
  {{- $_ := set $endpoint "authorization" (dict "credentials" (dict "name" (include "patchbay.name" (list . "metrics-key")) "key" "key")) }}
  {{- end }}
  {{- /* A request for a model that is scaled to zero waits for the next scrape, so scrape often. */}}
  {{- range include "patchbay.engines" . | fromJsonArray }}{{ if .autoscaling }}{{ $_ := set $endpoint "interval" "10s" }}{{ end }}{{ end }}
  endpoints: [{{ mergeOverwrite $endpoint (.Values.serviceMonitor.endpoint | default dict) | toJson }}]
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "patchbay.name" (list . "dashboard") }}
  labels: {{- include "patchbay.merge" (list $labels .Values.dashboard.labels) | nindent 4 }}
data:
  patchbay.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
