{{- define "patchbay.checkPod" -}}
{{- $root := index . 0 }}{{ $engine := index . 1 }}{{ $inputs := index . 2 -}}
{{- $pod := include "patchbay.podDefaults" $root | fromYaml -}}
{{- $pins := include "patchbay.existingPins" (list $root $engine) -}}
{{- /* Helm creates the release's ServiceAccount after its hooks, so it may not exist yet. */}}
{{- if and ($root.Values.serviceAccount).create (not (lookup "v1" "ServiceAccount" $root.Release.Namespace $pod.serviceAccountName)) -}}
  {{- $pod = omit $pod "serviceAccountName" -}}
{{- end -}}
{{ toYaml $pod }}
restartPolicy: Never
containers:
  - name: check
    {{- include "patchbay.containerDefaults" (list $root $engine.image) | nindent 4 }}
    {{- if $root.Values.check.allowUnknown }}
    command: [sh, -c, 'patchbay check "$@" || [ $? = 3 ]', check]
    {{- else }}
    command: [patchbay, check]
    {{- end }}
    {{- /* With no recipe, `patchbay serve` shortens a context that does not fit, so the check must allow that. */}}
    {{- if $engine.noRecipe }}{{ $engine = set (deepCopy $engine) "flags" (prepend ($engine.flags | default list) "--max-model-len=auto") }}{{ end }}
    args: {{- include "patchbay.arguments" (list $root $engine list) | nindent 6 }}
    env:
      {{- include "patchbay.engineEnv" . | nindent 6 }}
      {{- /* On a GPU node, NVIDIA's runtime would otherwise expose every GPU to this pod. */}}
      - {name: NVIDIA_VISIBLE_DEVICES, value: void}
      {{- if $pins }}
      - {name: PATCHBAY_PINS, value: /var/run/patchbay-pins}
      {{- end }}
    resources: {requests: {cpu: "1", memory: 4Gi}}
    volumeMounts: {{- include "patchbay.engineMounts" (list $root $engine) | nindent 6 }}
      {{- if $pins }}
      - {name: patchbay-pins, mountPath: /var/run/patchbay-pins, readOnly: true}
      {{- end }}
    terminationMessagePolicy: FallbackToLogsOnError
volumes:
  {{- include "patchbay.engineVolumes" . | nindent 2 }}
  - {name: cache, emptyDir: {}}
  {{- with $pins }}
  - name: patchbay-pins
    configMap:
      name: {{ include "patchbay.pinsName" (list $root $engine) }}
      items: {{- . | nindent 8 }}
  {{- end }}
{{- end }}

{{/* (list $ NAME WEIGHT) */}}
{{- define "patchbay.hookMetadata" -}}
name: {{ index . 1 }}
labels: {{- include "patchbay.labels" (list (first .) "check") | nindent 2 }}
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-weight: {{ last . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
  helm.sh/hook-output-log-policy: hook-failed
{{- end }}

{{- if .Values.check.enabled }}
{{- /* Helm creates the release's ConfigMap and Secret after its hooks, so the check gets copies. */}}
{{- $inputs := include "patchbay.name" (list . "check-inputs") }}
{{- with include "patchbay.recipeFiles" . }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "patchbay.hookMetadata" (list $ $inputs -1) | nindent 2 }}
data: {{- . | indent 2 }}
{{- end }}
{{- with include "patchbay.hubToken" . }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "patchbay.hookMetadata" (list $ $inputs -1) | nindent 2 }}
data:
  token: {{ b64enc . | quote }}
{{- end }}
{{- range include "patchbay.engines" . | fromJsonArray }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "patchbay.hookMetadata" (list $ (include "patchbay.name" (list $ (print .key "-check"))) 0) | nindent 2 }}
spec:
  backoffLimit: 0
  {{- /* Helm leaves a failed hook behind, even on uninstall. */}}
  ttlSecondsAfterFinished: 86400
  template:
    metadata:
      labels: {{- include "patchbay.podLabels" (list $ (include "patchbay.selector" (list $ "check")) dict) | nindent 8 }}
    {{- /* The checkpoint may be on one of the engine's volumes. */}}
    {{- $values := merge (pick . "extraVolumes" "extraVolumeMounts" "initContainers") $.Values.check }}
    spec: {{- include "patchbay.podWithValues" (list (include "patchbay.checkPod" (list $ . $inputs)) $values (print "recipes." .key)) | nindent 6 }}
{{- end }}
{{- end }}
