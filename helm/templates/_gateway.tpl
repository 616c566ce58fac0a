{{/* A partial gateway pod: only the volumes, variables and resources that values can change. */}}
{{- define "patchbay.gatewayPodSettings" -}}
{{- $mounts := list (dict "name" "gateway-data" "mountPath" "/data") -}}
{{- $container := dict "name" "gateway" "securityContext" dict "resources" .Values.gateway.resources "volumeMounts" $mounts -}}
{{- $pod := dict "containers" (list $container) "volumes" (list (dict "name" "gateway-data" "emptyDir" dict)) -}}
{{- include "patchbay.podWithValues" (list (toYaml $pod) .Values.gateway "gateway") -}}
{{- end }}

{{/* A Kubernetes quantity, in MiB. */}}
{{- define "patchbay.mib" -}}
{{- $text := toString . }}{{ $unit := regexFind "[A-Za-z]*$" $text -}}
{{- $bytes := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- if not (hasKey $bytes $unit) }}{{ fail (printf "gateway.resources.limits.memory: write a size such as 2Gi, not %q" $text) }}{{ end -}}
{{- divf (mulf (trimSuffix $unit $text) (get $bytes $unit)) 1048576 | int -}}
{{- end }}

{{/*
The `limits` to add to the gateway's configuration, so that requests cannot push it over its memory limit.
It needs its base memory, `buffered-mib`, and four times `body-mib` for the body that it is editing.
*/}}
{{- define "patchbay.gatewayLimits" -}}
{{- $catalog := (.Files.Get "files/catalog.yaml" | fromYaml).gatewayLimits }}{{ $baseMib := 128 -}}
{{- $container := first (include "patchbay.gatewayPodSettings" . | fromYaml).containers -}}
{{- with (($container.resources).limits).memory -}}
  {{- $given := $.Values.gateway.config.limits | default dict -}}
  {{- $body := get $given "body-mib" | default (get $given "body_mib") | default $catalog.bodyMib | ceil | int -}}
  {{- $buffered := get $given "buffered-mib" | default (get $given "buffered_mib") -}}
  {{- $limit := include "patchbay.mib" . | int }}{{ $fixed := add $baseMib (mul 4 $body) -}}
  {{- $needed := add $fixed ($buffered | default (mul 2 $body) | ceil | int) -}}
  {{- if lt $limit $needed -}}
    {{- fail (printf "gateway.resources.limits.memory: large requests would get a gateway with %dMi OOM-killed. Raise it to %dMi, or lower body-mib or buffered-mib in gateway.config.limits" $limit $needed) -}}
  {{- end -}}
  {{- if and (not $buffered) (lt (sub $limit $fixed) (int $catalog.bufferedMib)) }}buffered-mib: {{ sub $limit $fixed }}{{ end -}}
{{- end -}}
{{- end }}

{{/* Not empty if the ServiceMonitor scrapes with a generated key. */}}
{{- define "patchbay.hasMetricsKey" -}}
{{- $endpoint := .Values.serviceMonitor.endpoint | default dict -}}
{{- $credentials := pick $endpoint "authorization" "basicAuth" "oauth2" "bearerTokenSecret" "bearerTokenFile" -}}
{{- if and .Values.serviceMonitor.enabled (not $credentials) }}true{{ end -}}
{{- end }}

{{/* (list $ VARIABLE) */}}
{{- define "patchbay.engineKeyEnv" -}}
{{- $secret := ((first .).Values.engineKey).existingSecret | default (include "patchbay.name" (list (first .) "engine-key")) -}}
- {name: {{ last . }}, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: key}}}
{{- end }}
