{{- if (.Values.serviceAccount).create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "patchbay.serviceAccount" . | quote }}
  labels: {{- include "patchbay.labels" (list . "account") | nindent 4 }}
  annotations: {{ .Values.serviceAccount.annotations | default dict | toJson }}
automountServiceAccountToken: false
{{- end }}
