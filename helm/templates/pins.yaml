{{- range $engine := include "patchbay.engines" . | fromJsonArray }}
{{- if .sharePins }}
{{- $name := include "patchbay.pinsName" (list $ $engine) }}
---
{{- /* It has no `data` here: the pods write that, and an upgrade leaves it unchanged. */}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "patchbay.labels" (list $ "pins") | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- include "patchbay.labels" (list $ "pins") | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ $name }}], verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "patchbay.labels" (list $ "pins") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - kind: ServiceAccount
    name: {{ dig "serviceAccountName" (include "patchbay.serviceAccount" $ | default "default") (.podSpec | default dict) | quote }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
