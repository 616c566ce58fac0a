{{- define "patchbay.valkeyPassword" -}}
{{- $secret := .Values.store.valkey.existingSecret | default (include "patchbay.name" (list . "usage-store")) -}}
- {name: VALKEY_PASSWORD, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: password}}}
{{- end }}

{{/*
Where usage is kept: `valkey` for the chart's, `url` for the one in `store`, `custom` for a Valkey in the gateway's settings,
or `file`. The chart cannot see every key's budget, so it rejects any store that is not both persistent and shared.
*/}}
{{- define "patchbay.storeKind" -}}
{{- $store := .Values.store | default dict }}{{ $enabled := ($store.valkey).enabled -}}
{{- $pod := include "patchbay.gatewayPodSettings" . | fromYaml }}{{ $container := first $pod.containers -}}
{{- $variable := dict -}}
{{- range $container.env }}{{ if eq .name "PATCHBAY_STORE" }}{{ $variable = . }}{{ end }}{{ end -}}
{{- $location := .Values.gateway.config.store | default $variable.value | default "" | toString | trim -}}
{{- $file := $location | default "/data/usage.db" -}}
{{- $file = isAbs $file | ternary $file (print "/config/" $file) | clean -}}
{{- $folder := "" }}{{ $volume := dict -}}
{{- range $mount := $container.volumeMounts -}}
  {{- $path := print (clean $mount.mountPath) "/" -}}
  {{- if and (hasPrefix $path $file) (gt (len $path) (len $folder)) -}}
    {{- $folder = $path -}}
    {{- range $pod.volumes }}{{ if eq .name $mount.name }}{{ $volume = . }}{{ end }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- if or (contains "://" $location) (and $variable.valueFrom (not $location)) -}}
  custom
{{- else if and (not $location) (or $store.url $store.existingSecret) -}}
  url
{{- else if and (not $location) $enabled -}}
  valkey
{{- else if or $location (not (hasKey $volume "emptyDir")) -}}
  {{- $instead := "Or move to Valkey: set store.valkey.enabled=true in place of the file, and run `patchbay merge-usage FILE` in a gateway pod" -}}
  {{- if not $volume.persistentVolumeClaim -}}
    {{- fail (printf "store: %s is not on a persistentVolumeClaim, so usage and budgets would be lost with a pod. Mount one there. %s" $file $instead) -}}
  {{- else if gt (int .Values.gateway.replicas) 1 -}}
    {{- fail (printf "store: gateway pods cannot share the file %s. Set gateway.replicas=1. %s" $file $instead) -}}
  {{- end -}}
  file
{{- else if not $store.valkey -}}
  {{- fail (include "patchbay.missingDefaultError" "store.valkey") -}}
{{- else if kindIs "bool" $enabled -}}
  {{- fail "store.valkey.enabled is false and no other store is given, so each gateway pod would have its own budgets, and lose its usage. Set store.valkey.enabled=true, store.url or store.existingSecret" -}}
{{- else -}}
  valkey
{{- end -}}
{{- end }}

{{/* How long a terminating gateway waits for Valkey to come back, as when a node that runs both is drained. */}}
{{- define "patchbay.flushSeconds" }}180{{ end }}

{{/* The environment variables for a gateway's usage store. */}}
{{- define "patchbay.storeEnv" -}}
{{- $kind := include "patchbay.storeKind" . }}{{ $name := include "patchbay.name" (list . "usage-store") -}}
- {name: PATCHBAY_FLUSH_SECONDS, value: {{ include "patchbay.flushSeconds" . | quote }}}
{{- if eq $kind "valkey" }}
{{ include "patchbay.valkeyPassword" . }}
- {name: PATCHBAY_STORE, value: "valkey://:$(VALKEY_PASSWORD)@{{ $name }}.{{ .Release.Namespace }}.svc"}
{{- else if eq $kind "url" }}
- {name: PATCHBAY_STORE, valueFrom: {secretKeyRef: {name: {{ .Values.store.existingSecret | default $name | quote }}, key: url}}}
{{- end -}}
{{- end }}

{{/* Not empty if the chart starts a Valkey. */}}
{{- define "patchbay.startsValkey" -}}
{{- if or ((.Values.store).valkey).enabled (eq (include "patchbay.storeKind" .) "valkey") }}true{{ end -}}
{{- end }}

{{- define "patchbay.valkeyPod" -}}
{{ include "patchbay.podDefaults" . }}
containers:
  - name: valkey
    image: {{ quote .Values.store.valkey.image }}
    imagePullPolicy: {{ .Values.image.pullPolicy }}
    securityContext:
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      readOnlyRootFilesystem: true
    command: [valkey-server]
    args: [--dir, /data, --appendonly, "yes", --requirepass, $(VALKEY_PASSWORD)]
    env: {{- include "patchbay.valkeyPassword" . | nindent 6 }}
    ports: [{name: valkey, containerPort: 6379}]
    resources: {{ toJson .Values.store.valkey.resources }}
    volumeMounts: [{name: data, mountPath: /data}]
    terminationMessagePolicy: FallbackToLogsOnError
    readinessProbe: {tcpSocket: {port: valkey}, periodSeconds: 2}
{{- end }}
