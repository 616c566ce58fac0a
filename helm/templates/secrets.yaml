{{- if not .Values.apiKeys.existingSecret }}
{{- $keys := include "patchbay.existingSecretValue" (list . "keys" "api-keys") | default (print "pb-" (randAlphaNum 40)) }}
{{- with .Values.apiKeys.keys }}{{ $keys = toYaml (dict "keys" .) }}{{ end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "patchbay.keysSecret" . }}
  labels: {{- include "patchbay.labels" (list . "gateway") | nindent 4 }}
data:
  keys: {{ b64enc $keys | quote }}
{{- end }}
{{- with include "patchbay.hubToken" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "patchbay.name" (list $ "hub-token") }}
  labels: {{- include "patchbay.labels" (list $ "engine") | nindent 4 }}
data:
  token: {{ b64enc . | quote }}
{{- end }}
