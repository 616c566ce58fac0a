{{- with .Values.ingress }}
{{- if .enabled }}
{{- $name := include "patchbay.name" (list $ "gateway") }}
{{- $host := required "ingress.host: an Ingress needs a host name" .host }}
{{- if and .tlsSecret .tls }}{{ fail "ingress: give tlsSecret or tls, not both" }}{{ end }}
{{- if not (or .tlsSecret .tls) }}
{{- fail "ingress.tlsSecret: without TLS, API keys would be sent unencrypted. Name a certificate's Secret, or set ingress.tls to `controller` for the controller's default certificate, to `external` if TLS ends at a load balancer, or to `none`" }}
{{- end }}
{{- $annotations := dict }}
{{- /* Buffering would delay streams, and the default limits cut off long responses and reject images. */}}
{{- range $setting, $value := dict "buffering" "off" "request-buffering" "off" "read-timeout" "3600" "send-timeout" "3600" "body-size" "0" }}
  {{- $_ := set $annotations (print "nginx.ingress.kubernetes.io/proxy-" $setting) $value }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  labels: {{- include "patchbay.labels" (list $ "gateway") | nindent 4 }}
  annotations: {{- include "patchbay.merge" (list (toYaml $annotations) .annotations) | nindent 4 }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecret }}
  tls: [{hosts: [{{ quote $host }}], secretName: {{ quote .tlsSecret }}}]
  {{- else if eq .tls "controller" }}
  tls: [{hosts: [{{ quote $host }}]}]
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          {{- /* Only the console and the routes that require a key: /metrics stays inside the cluster. */}}
          {{- range list "/v1" "/tokenize" "/detokenize" "/pooling" "/classify" "/score" "/rerank" "/v2/rerank" "/status" "/usage" "/ui" }}
          - {path: {{ . }}, pathType: Prefix, backend: {service: {name: {{ $name }}, port: {name: http}}}}
          {{- end }}
{{- end }}
{{- end }}
