{{/*
(list YAML VALUES VALUES_PATH): applies the pod values of `engines`, a recipe or `gateway` to a pod, then their podSpec.
*/}}
{{- define "patchbay.podWithValues" -}}
{{- $pod := fromYaml (first .) }}{{ $values := index . 1 }}{{ $valuesPath := last . -}}
{{- with $pod.Error }}{{ fail . }}{{ end -}}
{{- $builtIn := first $pod.containers -}}
{{- with $values.priorityClassName }}{{ $_ := set $pod "priorityClassName" . }}{{ end -}}
{{- include "patchbay.addEntries" (list $pod "volumes" $values.extraVolumes "name" (print $valuesPath ".extraVolumes")) -}}
{{- include "patchbay.addEntries" (list $builtIn "volumeMounts" $values.extraVolumeMounts "mountPath" (print $valuesPath ".extraVolumeMounts")) -}}
{{- range $value, $field := dict "extraContainers" "containers" "initContainers" "initContainers" -}}
  {{- $containers := list -}}
  {{- range get $values $value | default list -}}
    {{- $container := deepCopy . -}}
    {{- if not (hasKey . "securityContext") }}{{ $_ := set $container "securityContext" (omit $builtIn.securityContext "readOnlyRootFilesystem") }}{{ end -}}
    {{- $containers = append $containers $container -}}
  {{- end -}}
  {{- include "patchbay.addEntries" (list $pod $field $containers "name" (print $valuesPath "." $value)) -}}
{{- end -}}
{{- include "patchbay.mergePodSpec" (list (toYaml $pod) $values.podSpec) -}}
{{- end }}

{{/* (list MAPPING KEY ENTRIES FIELD VALUES_PATH): appends to the list at KEY, and fails on a duplicate FIELD. */}}
{{- define "patchbay.addEntries" -}}
{{- $mapping := index . 0 }}{{ $key := index . 1 }}{{ $field := index . 3 }}{{ $valuesPath := index . 4 -}}
{{- range $entry := index . 2 -}}
  {{- $entries := get $mapping $key | default list -}}
  {{- range $entries -}}
    {{- if eq (get . $field) (get $entry $field) }}{{ fail (printf "%s: the %s %q is taken" $valuesPath $field (get . $field)) }}{{ end -}}
  {{- end -}}
  {{- $_ := set $mapping $key (append $entries $entry) -}}
{{- end -}}
{{- end }}

{{/* (list SELECTOR NODE_LABELS STRICTLY) */}}
{{- define "patchbay.topologySpread" -}}
{{- $selector := fromYaml (first .) }}{{ $strictly := last . -}}
{{- with index . 1 -}}
topologySpreadConstraints:
  {{- range . }}
  - maxSkew: 1
    topologyKey: {{ quote . }}
    labelSelector: {matchLabels: {{ toJson $selector }}}
    whenUnsatisfiable: {{ empty $strictly | ternary "ScheduleAnyway" "DoNotSchedule" }}
    {{- if $strictly }}
    {{- /* Otherwise a tainted node counts as an empty domain, and all but the first pods stay pending. */}}
    nodeTaintsPolicy: Honor
    {{- end }}
  {{- end }}
{{- end -}}
{{- end }}

{{/* (list $ SELECTOR POD_LABELS) */}}
{{- define "patchbay.podLabels" -}}
{{- mergeOverwrite dict ((first .).Values.commonLabels | default dict) (last . | default dict) (fromYaml (index . 1)) | toYaml -}}
{{- end }}

{{/* The pods' ServiceAccount name, or empty for the namespace's default. */}}
{{- define "patchbay.serviceAccount" -}}
{{- $account := .Values.serviceAccount | default dict -}}
{{- $account.name | default (empty $account.create | ternary "" (include "patchbay.name" (list . "pods"))) -}}
{{- end }}
