{{/* (list $ ACCOUNT SECRETS) */}}
{{- define "patchbay.fillSecretsPod" -}}
{{- $root := first . -}}
{{- $account := dict "serviceAccountName" (index . 1) "automountServiceAccountToken" true -}}
{{ include "patchbay.merge" (list (include "patchbay.podDefaults" $root) $account) }}
restartPolicy: OnFailure
{{- with pick ($root.Values.gateway.podSpec | default dict) "nodeSelector" "tolerations" "affinity" }}
{{ toYaml . }}
{{- end }}
containers:
  - name: fill-secrets
    {{- include "patchbay.containerDefaults" (list $root "gateway") | nindent 4 }}
    command: [python3, -c, {{ include "patchbay.literal" ($root.Files.Get "files/fill_secrets.py") }}]
    args:
      {{- range last . }}
      - {{ .name }}/{{ .key }}
      {{- end }}
    resources: {requests: {cpu: 50m, memory: 64Mi}, limits: {memory: 64Mi}}
    terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- $secrets := list }}
{{- if not (.Values.engineKey).existingSecret }}
{{- $secrets = append $secrets (dict "suffix" "engine-key" "key" "key" "component" "engine") }}
{{- end }}
{{- if include "patchbay.hasMetricsKey" . }}
{{- $secrets = append $secrets (dict "suffix" "metrics-key" "key" "key" "component" "gateway") }}
{{- end }}
{{- if and (include "patchbay.startsValkey" .) (not .Values.store.valkey.existingSecret) }}
{{- $secrets = append $secrets (dict "suffix" "usage-store" "key" "password" "component" "store") }}
{{- end }}
{{- /*
Running pods hold these values, so they must never change. `helm template` and Argo CD cannot read the cluster:
for them, `lookup` returns an empty mapping with no `items`. They get Secrets with no data, which a Job fills in once.
*/}}
{{- $connected := lookup "v1" "Service" .Release.Namespace "" }}
{{- $names := list }}
{{- range $secrets }}
{{- $_ := set . "name" (include "patchbay.name" (list $ .suffix)) }}{{ $names = append $names .name }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ .name }}
  labels: {{- include "patchbay.labels" (list $ .component) | nindent 4 }}
{{- if $connected }}
data:
  {{ .key }}: {{ include "patchbay.existingSecretValue" (list $ .key .suffix) | default (randAlphaNum 40) | b64enc | quote }}
{{- end }}
{{- end }}
{{- if and $secrets (not $connected) }}
{{- $name := include "patchbay.name" (list . "fill-secrets") }}
{{- $labels := include "patchbay.labels" (list . "secrets") }}
{{- $podLabels := include "patchbay.podLabels" (list . (include "patchbay.selector" (list . "secrets")) dict) | fromYaml }}
{{- $pod := include "patchbay.fillSecretsPod" (list . $name $secrets) | fromYaml }}
{{- $template := dict "metadata" (dict "labels" $podLabels) "spec" $pod | toYaml }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: {{ toJson $names }}, verbs: [get, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ quote .Release.Namespace }}}]
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- /* A Job's pod template is immutable, so a changed template needs a new Job name. */}}
  name: {{ $name }}-{{ sha256sum $template | trunc 8 }}
  labels: {{- $labels | nindent 4 }}
spec:
  template: {{- $template | nindent 4 }}
{{- end }}
