{{- define "patchbay.testPod" -}}
{{ include "patchbay.podDefaults" . }}
restartPolicy: Never
containers:
  - name: test
    {{- include "patchbay.containerDefaults" (list . "gateway") | nindent 4 }}
    command: [python3, -u, -c, {{ include "patchbay.literal" (.Files.Get "files/evaluate_models.py") }}]
    args:
      - http://{{ include "patchbay.name" (list . "gateway") }}:{{ int .Values.gateway.service.port }}
      - {{ int .Values.startupSeconds | quote }}
      {{- range include "patchbay.engines" . | fromJsonArray }}
      {{- if .replicas }}
      - {{ include "patchbay.literal" .model }}
      {{- end }}
      {{- end }}
    resources: {requests: {cpu: 50m, memory: 128Mi}}
    volumeMounts: {{- include "patchbay.gatewayMounts" . | nindent 6 }}
volumes: {{- include "patchbay.gatewayVolumes" . | nindent 2 }}
{{- end }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "patchbay.name" (list . "test") }}
  labels: {{- include "patchbay.labels" (list . "test") | nindent 4 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
{{- /* The gateway's sidecars would keep this pod from completing. */}}
{{- $values := omit .Values.gateway "extraContainers" }}
{{- $_ := set $values "podSpec" (omit (.Values.gateway.podSpec | default dict) "containers") }}
spec: {{- include "patchbay.podWithValues" (list (include "patchbay.testPod" .) $values "gateway") | nindent 2 }}
