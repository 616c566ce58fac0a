{{/* The PromQL matchers for this release's gateways. PromQL accepts JSON's string escapes. */}}
{{- define "patchbay.gatewayMatchers" -}}
{{- $labels := (.Values.prometheus).labels -}}
{{- if not $labels -}}
  {{- if not .Values.serviceMonitor.enabled -}}
    {{- fail "autoscaling and alerts need the gateway's metrics. Set serviceMonitor.enabled, or prometheus.labels if you scrape them another way" -}}
  {{- end -}}
  {{- /* Prometheus Operator adds these labels to a ServiceMonitor's targets. */}}
  {{- $labels = dict "namespace" .Release.Namespace "service" (include "patchbay.name" (list . "gateway")) -}}
{{- end -}}
{{- $matchers := list -}}
{{- range $name, $value := $labels }}{{ $matchers = append $matchers (printf "%s=%s" $name (toJson $value)) }}{{ end -}}
{{- join ", " $matchers -}}
{{- end }}

{{/* (list $ ENGINE) */}}
{{- define "patchbay.modelMatchers" -}}
{{ include "patchbay.gatewayMatchers" (first .) }}, model={{ toJson (last .).model }}
{{- end }}

{{/* (list $ ENGINE): PromQL for the queued and in-flight requests on all gateways. Empty while none is scraped. */}}
{{- define "patchbay.loadQuery" -}}
{{- $model := include "patchbay.modelMatchers" . -}}
sum(patchbay_queued_requests{ {{- $model -}} } or patchbay_replica_load{ {{- $model -}} })
{{- end }}

{{/*
(list $ ENGINE): PromQL that gives 1 if the model has had a recent request, and 0 otherwise.
The counters catch a request that finished between two scrapes, was rejected, or went to a fallback.
increase() misses a counter's first sample, so a new series counts too. A series that only missed some scrapes is not new.
*/}}
{{- define "patchbay.inUseQuery" -}}
{{- $model := include "patchbay.modelMatchers" . -}}
{{- $counted := list -}}
{{- range list "requests" "fallbacks" -}}
  {{- $counter := printf "patchbay_%s_total{%s}" . $model -}}
  {{- $counted = append $counted (printf "increase(%[1]s[2m]) > 0 or (%[1]s unless last_over_time(%[1]s[1h] offset 2m))" $counter) -}}
{{- end -}}
clamp_max(count({{ join " or " $counted }}) or {{ include "patchbay.loadQuery" . }}, 1)
{{- end }}
