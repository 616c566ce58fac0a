{{/* (list DEFAULTS ENGINE): the engine's `autoscaling` merged over that of `engines`, as JSON. Empty if disabled. */}}
{{- define "patchbay.autoscaling" -}}
{{- $engine := last . }}{{ $valuesPath := printf "recipes.%s.autoscaling" $engine.key -}}
{{- $scaling := deepCopy (first . | default dict) -}}
{{- range $name, $value := $engine.autoscaling }}{{ $_ := set $scaling $name $value }}{{ end -}}
{{- if and $scaling.enabled $engine.replicas -}}
  {{- range list "maxReplicas" "requestsPerReplica" "idleSeconds" "waitSeconds" -}}
    {{- if not (hasKey $scaling .) }}{{ fail (include "patchbay.missingDefaultError" (print $valuesPath "." .)) }}{{ end -}}
  {{- end -}}
  {{- if kindIs "invalid" $scaling.minReplicas }}{{ $_ := set $scaling "minReplicas" $engine.replicas }}{{ end -}}
  {{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) -}}
    {{- fail (printf "%s.maxReplicas: %d is below the minimum of %d" $valuesPath (int $scaling.maxReplicas) (int $scaling.minReplicas)) -}}
  {{- end -}}
  {{- set $scaling "toZero" (eq (int $scaling.minReplicas) 0) | toJson -}}
{{- else -}}
  {}
{{- end -}}
{{- end }}
