{{- define "patchbay.valkeyPassword" -}}
{{- $secret := .Values.store.valkey.existingSecret | default (include "patchbay.name" (list . "usage-store")) -}}
- {name: VALKEY_PASSWORD, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: password}}}
{{- end }}

{{/*
Where usage is kept: `valkey` for the chart's, `url` for the one in `store`, `own` for a Valkey in the gateway's settings,
or `file`. The chart cannot see every key's budget, so it rejects whatever is not both kept and shared.
*/}}
{{- define "patchbay.storeKind" -}}
{{- $store := .Values.store | default dict }}{{ $enabled := ($store.valkey).enabled -}}
{{- $pod := include "patchbay.gatewayPodSettings" . | fromYaml }}{{ $container := first $pod.containers -}}
{{- $variable := dict -}}
{{- range $container.env }}{{ if eq .name "PATCHBAY_STORE" }}{{ $variable = . }}{{ end }}{{ end -}}
{{- $place := .Values.gateway.config.store | default $variable.value | default "" | toString | trim -}}
{{- $file := $place | default "/data/usage.db" -}}
{{- $file = isAbs $file | ternary $file (print "/config/" $file) | clean -}}
{{- $folder := "" }}{{ $volume := dict -}}
{{- range $mount := $container.volumeMounts -}}
  {{- $path := print (clean $mount.mountPath) "/" -}}
  {{- if and (hasPrefix $path $file) (gt (len $path) (len $folder)) -}}
    {{- $folder = $path -}}
    {{- range $pod.volumes }}{{ if eq .name $mount.name }}{{ $volume = . }}{{ end }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- if or (contains "://" $place) (and $variable.valueFrom (not $place)) -}}
  own
{{- else if and (not $place) (or $store.url $store.existingSecret) -}}
  url
{{- else if and (not $place) $enabled -}}
  valkey
{{- else if or $place (not (hasKey $volume "emptyDir")) -}}
  {{- $instead := "Or move to Valkey: set store.valkey.enabled=true in place of the file, and run `patchbay merge-usage FILE` in a gateway pod" -}}
  {{- if not $volume.persistentVolumeClaim -}}
    {{- fail (printf "store: %s is not on a persistentVolumeClaim, so usage and budgets would be lost with a pod. Mount one there. %s" $file $instead) -}}
  {{- else if gt (int .Values.gateway.replicas) 1 -}}
    {{- fail (printf "store: gateway pods cannot share the file %s. Set gateway.replicas=1. %s" $file $instead) -}}
  {{- end -}}
  file
{{- else if not $store.valkey -}}
  {{- fail (include "patchbay.noDefault" "store.valkey") -}}
{{- else if kindIs "bool" $enabled -}}
  {{- fail "store.valkey.enabled is false and no other store is given, so each gateway pod would have its own budgets, and lose its usage. Set store.valkey.enabled=true, store.url or store.existingSecret" -}}
{{- else -}}
  valkey
{{- end -}}
{{- end }}

{{/* Seconds for which a stopping gateway waits for a Valkey that is down, as when a node with both is drained. */}}
{{- define "patchbay.flushSeconds" }}180{{ end }}

{{/* The variables that lead a gateway to its store. */}}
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
{{ include "patchbay.pod" . }}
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
