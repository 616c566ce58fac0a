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
  endpoints: [{port: http, path: /metrics}]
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
