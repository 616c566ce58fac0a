{{/* (list $ SUFFIX): an object's name. The limit of 45 characters leaves room for what StatefulSets and LeaderWorkerSets append. */}}
{{- define "patchbay.name" -}}
{{- $whole := printf "%s-%s" (first .).Release.Name (last .) -}}
{{- $name := regexReplaceAll "[^a-z0-9]+" (lower $whole) "-" | trimSuffix "-" -}}
{{- if regexMatch "^[0-9]" $name }}{{ $name = print "patchbay-" $name }}{{ end -}}
{{- if gt (len $name) 45 }}{{ $name = printf "%s-%s" (trunc 36 $name | trimSuffix "-") (sha256sum $whole | trunc 8) }}{{ end -}}
{{- $name -}}
{{- end }}

{{/* (list $ COMPONENT) */}}
{{- define "patchbay.selector" -}}
app.kubernetes.io/name: patchbay
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* (list $ COMPONENT) */}}
{{- define "patchbay.labels" -}}
{{ include "patchbay.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- with (first .).Values.commonLabels }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* (list $ TAG_SUFFIX): a container's image and securityContext. */}}
{{- define "patchbay.containerDefaults" -}}
{{- $root := first . -}}
{{- $image := $root.Values.image -}}
{{- $registry := empty $image.registry | ternary "" (print (trimSuffix "/" $image.registry) "/") -}}
image: {{ printf "%spatchbay:%s-%s" $registry ($image.tag | default $root.Chart.AppVersion) (last .) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  {{- /* An engine needs a writable root: FlashInfer downloads missing kernels into its package's folder. */}}
  readOnlyRootFilesystem: {{ eq (last .) "gateway" }}
{{- end }}

{{/* The fields that all pods share. */}}
{{- define "patchbay.podDefaults" -}}
automountServiceAccountToken: {{ (.Values.serviceAccount).mountToken | default false }}
{{- with include "patchbay.serviceAccount" . }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- /* A Service named vllm would otherwise set VLLM_PORT. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 2000
  fsGroup: 2000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* (list YAML MAPPING): YAML with MAPPING merged over it. */}}
{{- define "patchbay.merge" -}}
{{- $base := fromYaml (first .) -}}
{{- with $base.Error }}{{ fail . }}{{ end -}}
{{- mergeOverwrite $base (last . | default dict | deepCopy) | toYaml -}}
{{- end }}

{{/* The error message for a value that is missing although the chart has a default. */}}
{{- define "patchbay.missingDefaultError" -}}
{{ . }} is not set. --reuse-values leaves out a newer chart's defaults: use --reset-then-reuse-values
{{- end }}

{{/* A user's value as a quoted argument or variable, in which Kubernetes must not expand $(NAME). */}}
{{- define "patchbay.literal" -}}
{{- kindIs "string" . | ternary (toString .) (toJson .) | replace "$" "$$" | toJson -}}
{{- end }}

{{/*
How long a terminating pod keeps accepting requests, until nothing routes to it any more.
For an engine, this covers 30 s of cluster DNS caching and the 5 s between the gateway's lookups.
*/}}
{{- define "patchbay.enginePreStopSeconds" }}40{{ end }}
{{- define "patchbay.gatewayPreStopSeconds" }}5{{ end }}

{{/* (list $ KEY SUFFIX): the value that KEY now has in the cluster, in this release's Secret. */}}
{{- define "patchbay.existingSecretValue" -}}
{{- $root := first . -}}
{{- $secret := lookup "v1" "Secret" $root.Release.Namespace (include "patchbay.name" (list $root (last .))) -}}
{{- dig "data" (index . 1) "" $secret | b64dec -}}
{{- end }}

{{- define "patchbay.hubToken" -}}
{{- if not .Values.hubToken.existingSecret -}}
{{- .Values.hubToken.value | default (include "patchbay.existingSecretValue" (list . "token" "hub-token")) | trim -}}
{{- end -}}
{{- end }}

{{- define "patchbay.keysSecret" -}}
{{- .Values.apiKeys.existingSecret | default (include "patchbay.name" (list . "api-keys")) -}}
{{- end }}

{{/* The volumes and mounts of the gateway's configuration. Kubernetes updates whole folders in place, not subPaths. */}}
{{- define "patchbay.gatewayVolumes" -}}
- {name: config, configMap: {name: {{ include "patchbay.name" (list . "config") }}}}
- {name: keys, secret: {secretName: {{ include "patchbay.keysSecret" . | quote }}, items: [{key: keys, path: keys}]}}
{{- end }}
{{- define "patchbay.gatewayMounts" -}}
- {name: config, mountPath: /config, readOnly: true}
- {name: keys, mountPath: /keys, readOnly: true}
{{- end }}
