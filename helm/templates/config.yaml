{{- $models := dict }}
{{- range include "patchbay.engines" . | fromJsonArray }}
  {{- $service := include "patchbay.name" (list $ (print .key "-engines")) }}
  {{- $model := dict "replicas" (list (printf "dns+http://%s.%s.svc:8000" $service $.Release.Namespace)) }}
  {{- if .reference }}{{ $_ := set $model "recipe" .reference }}{{ end }}
  {{- if .referenceFile }}
    {{- $_ := set $model "reference" (printf "%s.json" .key) }}
  {{- else if or .checkpoint .revision }}
    {{- /* A recipe's reference scores apply only to the recipe's checkpoint. */}}
    {{- $_ := set $model "reference" "off" }}
  {{- end }}
  {{- if .autoscaling.toZero }}{{ $_ := set $model "wait" (int .autoscaling.waitSeconds) }}{{ end }}
  {{- $model = mergeOverwrite $model (.gateway | default dict) }}
  {{- if .noRecipe }}
    {{- $given := $model.aliases | default list }}
    {{- $_ := set $model "aliases" (append (kindIs "slice" $given | ternary $given (list $given)) .checkpoint) }}
    {{- if not (pick $model "known-answers" "known_answers") }}
      {{- $_ := set $model "known-answers" ($.Files.Get "files/catalog.yaml" | fromYaml).knownAnswers }}
    {{- end }}
  {{- end }}
  {{- $_ := set $models .model $model }}
{{- end }}
{{- $config := dict "models" $models "keys-file" "/keys/keys" "timeouts" (dict "drain" .Values.drainSeconds) }}
{{- with include "patchbay.gatewayLimits" . }}{{ $_ := set $config "limits" (fromYaml .) }}{{ end }}
{{- /* Unlike the Ingress, such a Service exposes /metrics outside the cluster. */}}
{{- if and (ne .Values.gateway.service.type "ClusterIP") (not (hasKey .Values.gateway.config "protect_metrics")) }}
  {{- $_ := set $config "protect-metrics" true }}
{{- end }}
{{- /* The gateway reloads this file when it changes, so its pods need no checksum annotation. */}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "patchbay.name" (list . "config") }}
  labels: {{- include "patchbay.labels" (list . "gateway") | nindent 4 }}
data:
  {{- /* No recipe's name can start with an underscore. */}}
  _gateway.yaml: | {{- include "patchbay.merge" (list (toYaml $config) .Values.gateway.config) | nindent 4 }}
  {{- include "patchbay.recipeFiles" . | indent 2 }}
