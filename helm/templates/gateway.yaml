{{- define "patchbay.gatewayPod" -}}
{{- $preStopSeconds := include "patchbay.gatewayPreStopSeconds" . -}}
{{ include "patchbay.podDefaults" . }}
terminationGracePeriodSeconds: {{ add $preStopSeconds .Values.drainSeconds (include "patchbay.flushSeconds" .) 10 }}
{{- /* `helm upgrade --reuse-values` from a chart without this value leaves it out. */}}
{{- $spreadOver := dig "spreadOver" (list "kubernetes.io/hostname") .Values.gateway }}
{{ include "patchbay.topologySpread" (list (include "patchbay.selector" (list . "gateway")) $spreadOver .Values.gateway.spreadStrictly) }}
containers:
  - name: gateway
    {{- include "patchbay.containerDefaults" (list . "gateway") | nindent 4 }}
    args: [--config, /config/_gateway.yaml]
    env:
      - {name: PATCHBAY_API_KEYS_FILE, value: /keys/keys} # for `patchbay status`
      {{- /* These are variables and not config keys, since during an upgrade the old gateways read the new config too. */}}
      {{- include "patchbay.engineKeyEnv" (list . "PATCHBAY_ENGINE_KEY") | nindent 6 }}
      {{- if include "patchbay.hasMetricsKey" . }}
      - {name: PATCHBAY_METRICS_KEY, valueFrom: {secretKeyRef: {name: {{ include "patchbay.name" (list . "metrics-key") }}, key: key}}}
      {{- end }}
      {{- if and .Values.ingress.enabled (not (hasPrefix "*" .Values.ingress.host)) }}
      - {name: PATCHBAY_ALLOWED_HOSTS, value: {{ include "patchbay.literal" .Values.ingress.host }}} # for a keyless gateway
      {{- end }}
      {{- include "patchbay.storeEnv" . | nindent 6 }}
    ports: [{name: http, containerPort: 8000}]
    resources: {{ toJson .Values.gateway.resources }}
    volumeMounts: {{- include "patchbay.gatewayMounts" . | nindent 6 }}
      - {name: gateway-data, mountPath: /data}
    terminationMessagePolicy: FallbackToLogsOnError
    {{- /* Not /ready: while every model loads, clients should get a 503 with Retry-After, not a refused connection. */}}
    readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, timeoutSeconds: 5}
    livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}
    lifecycle:
      {{- /* Holds traffic back until a new pod has a replica that passed its known-answer check, for at most 30 s. */}}
      postStart: {exec: {command: [sh, -c, "for _ in $(seq 30); do patchbay-healthy /ready && break; sleep 1; done"]}}
      preStop: {exec: {command: [sleep, {{ quote $preStopSeconds }}]}}
volumes: {{- include "patchbay.gatewayVolumes" . | nindent 2 }}
  - {name: gateway-data, emptyDir: {}}
{{- end }}

{{- $name := include "patchbay.name" (list . "gateway") }}
{{- $labels := include "patchbay.labels" (list . "gateway") }}
{{- $selector := include "patchbay.selector" (list . "gateway") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: {{ int .Values.gateway.replicas }}
  {{- if eq (include "patchbay.storeKind" .) "file" }}
  {{- /* Two pods must never have the file open. */}}
  strategy: {type: Recreate}
  {{- else }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxUnavailable: 0, maxSurge: 1}}
  {{- end }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- include "patchbay.podLabels" (list . $selector .Values.gateway.podLabels) | nindent 8 }}
      {{- $annotations := deepCopy (.Values.gateway.podAnnotations | default dict) }}
      {{- /* A gateway opens its store only at startup, so a new URL must restart it. */}}
      {{- with (.Values.store).url }}{{ $_ := set $annotations "patchbay/store-digest" (sha256sum .) }}{{ end }}
      {{- with $annotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec: {{- include "patchbay.podWithValues" (list (include "patchbay.gatewayPod" .) .Values.gateway "gateway") | nindent 6 }}
---
{{- $service := .Values.gateway.service }}
{{- if and (ne $service.type "ClusterIP") (not $service.tls) }}
{{- fail (printf "gateway.service.tls: a %s serves plain HTTP outside the cluster, so API keys would be sent unencrypted. Use an Ingress with TLS, or set this to `external` if TLS ends at a load balancer, or to `none`" $service.type) }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  {{- with $service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector: {{- $selector | nindent 4 }}
  ports: [{name: http, port: {{ int .Values.gateway.service.port }}, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- $selector | nindent 6 }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000, protocol: TCP}]
      {{- with .Values.networkPolicy.gatewayFrom }}
      from:
        - podSelector:
            matchLabels: {{- include "patchbay.selector" (list $ "test") | nindent 14 }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
