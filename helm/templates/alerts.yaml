{{/* Maps each alert's name to its rules. */}}
{{- define "patchbay.alerts" -}}
{{- $gateways := include "patchbay.gatewayMatchers" . }}{{ $engines := include "patchbay.engines" . | fromJsonArray -}}
{{- $all := printf "{%s}" $gateways }}{{ $alwaysUp := $gateways -}}
{{- range $engines }}{{ if or .autoscaling.toZero (not .replicas) }}{{ $alwaysUp = printf "%s, model!=%s" $alwaysUp (toJson .model) }}{{ end }}{{ end -}}
{{- $model := "{{ $labels.model }}" -}}
PatchbayGatewayDown:
  - expr: |-
      absent(patchbay_config_valid{{ $all }})
    for: 5m
    severity: critical
    summary: No gateway pod is being scraped.
PatchbayModelDown:
  - expr: |-
      max by (model) (patchbay_serving_replicas{ {{- $alwaysUp -}} }) == 0
    for: 10m
    severity: critical
    summary: No replica of {{ $model }} is serving.
PatchbayModelNotWaking:
  {{- range $engines }}{{ if .autoscaling.toZero }}
  - expr: |-
      max by (model) (patchbay_serving_replicas{ {{- include "patchbay.modelMatchers" (list $ .) -}} }) == 0
      and on () {{ include "patchbay.inUseQuery" (list $ .) }} > 0
    for: {{ max 600 .autoscaling.waitSeconds }}s
    severity: critical
    summary: The model {{ $model }} has requests, but has not scaled up from zero.
  {{- end }}{{ end }}
PatchbayReplicaQuarantined:
  - expr: |-
      max by (model, replica) (patchbay_replica_state{ {{- $gateways }}, state="quarantined"}) == 1
    for: 5m
    severity: warning
    summary: The replica {{ "{{ $labels.replica }}" }} of {{ $model }} gives wrong answers, and is out of service.
PatchbayRequestsFailing:
  - expr: |-
      sum by (model) (rate(patchbay_requests_total{ {{- $gateways }}, status=~"5.."}[5m]))
      / sum by (model) (rate(patchbay_requests_total{{ $all }}[5m])) > {{ include "patchbay.alertThreshold" (list . "errorRatio") }}
    for: 10m
    severity: warning
    summary: The 5xx rate of {{ $model }} is {{ "{{ $value | humanizePercentage }}" }}.
PatchbayRequestsQueueing:
  - expr: |-
      sum by (model) (patchbay_queued_requests{{ $all }}) > 0
      and max by (model) (patchbay_serving_replicas{{ $all }}) > 0
    for: 15m
    severity: warning
    summary: The replicas of {{ $model }} are at their concurrency limit, and requests are queueing.
PatchbayFirstTokenSlow:
  - expr: |-
      histogram_quantile(0.95, sum by (model, le) (rate(patchbay_time_to_first_token_seconds_bucket{{ $all }}[5m])))
      > {{ include "patchbay.alertThreshold" (list . "firstTokenSeconds") }}
    for: 15m
    severity: warning
    summary: The p95 TTFT of {{ $model }} is {{ "{{ $value | humanizeDuration }}" }}.
PatchbayStoreDown:
  - expr: |-
      min(patchbay_store_up{{ $all }}) == 0
    for: 5m
    severity: warning
    summary: A gateway cannot write to the usage store.
PatchbayConfigRefused:
  - expr: |-
      min(patchbay_config_valid{{ $all }}) == 0
    for: 5m
    severity: warning
    summary: A gateway has rejected its new configuration or keys, and a new pod would not start.
{{- end }}

{{/* (list $ NAME): an alert's threshold. It may be a string, since --set passes a fraction as one. */}}
{{- define "patchbay.alertThreshold" -}}
{{- get (first .).Values.alerts (last .) | required (include "patchbay.missingDefaultError" (print "alerts." (last .))) -}}
{{- end }}

{{- if (.Values.alerts).enabled }}
{{- $alerts := include "patchbay.alerts" . | fromYaml }}
{{- with $alerts.Error }}{{ fail . }}{{ end }}
{{- range .Values.alerts.disabled }}
  {{- if not (hasKey $alerts .) }}{{ fail (printf "alerts.disabled: %q is not an alert. Choose from %s" . (keys $alerts | sortAlpha | join ", ")) }}{{ end }}
{{- end }}
{{- $labels := dict "namespace" .Release.Namespace "release" .Release.Name }}
{{- /* Prometheus reads a label's value as a template. */}}
{{- range $name, $value := .Values.alerts.ruleLabels }}{{ $_ := set $labels $name (replace "{{" "{{ `{{` }}" $value) }}{{ end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "patchbay.name" (list . "gateway") }}
  labels: {{- include "patchbay.merge" (list (include "patchbay.labels" (list . "gateway")) .Values.alerts.labels) | nindent 4 }}
spec:
  groups:
    - name: patchbay
      rules:
        {{- range $name, $rules := $alerts }}{{ if not (has $name ($.Values.alerts.disabled | default list)) }}{{ range $rules }}
        - alert: {{ $name }}
          expr: {{ quote .expr }}
          for: {{ .for }}
          labels: {{ merge (dict) $labels (pick . "severity") | toJson }}
          annotations: {summary: {{ quote .summary }}}
        {{- end }}{{ end }}{{ end }}
{{- end }}
