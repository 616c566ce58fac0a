{{/* (list YAML POD_SPEC): the chart's pod with a user's podSpec merged in. Its lists are added to the chart's. */}}
{{- define "patchbay.mergePodSpec" -}}
{{- $base := fromYaml (first .) }}{{ $override := last . | default dict | deepCopy -}}
{{- range $container := $override.containers -}}
  {{- range $builtIn := $base.containers -}}
    {{- if eq $builtIn.name (toString $container.name) -}}
      {{- include "patchbay.extendLists" (list $builtIn $container (dict "env" "name" "ports" "name" "volumeMounts" "mountPath")) -}}
      {{- range $key, $value := $builtIn }}{{ if not (hasKey $container $key) }}{{ $_ := set $container $key $value }}{{ end }}{{ end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $mergeKeys := dict "containers" "name" "initContainers" "name" "volumes" "name" "imagePullSecrets" "name" "tolerations" "" "topologySpreadConstraints" "topologyKey" -}}
{{- include "patchbay.extendLists" (list $base $override $mergeKeys) -}}
{{- include "patchbay.merge" (list (first .) $override) -}}
{{- end }}

{{/*
(list BASE OVERRIDE MERGE_KEYS): prepends BASE's entries to each of OVERRIDE's lists that MERGE_KEYS names.
An OVERRIDE entry with the same merge key replaces BASE's. An empty list stays empty.
*/}}
{{- define "patchbay.extendLists" -}}
{{- $base := index . 0 }}{{ $override := index . 1 -}}
{{- range $key, $field := index . 2 -}}
  {{- with $given := get $override $key -}}
    {{- $entries := list -}}
    {{- range $builtIn := get $base $key | default list -}}
      {{- $entry := $builtIn -}}
      {{- range $given }}{{ if and $field (eq (toString (get . $field)) (get $builtIn $field)) }}{{ $entry = . }}{{ end }}{{ end -}}
      {{- $entries = append $entries $entry -}}
    {{- end -}}
    {{- $_ := set $override $key (concat $entries $given | uniq) -}}
  {{- end -}}
{{- end -}}
{{- end }}
