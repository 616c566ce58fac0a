{{- /* `helm upgrade --reuse-values` from a chart without `store` leaves it out. */}}
{{- with $store := .Values.store }}{{ with $ }}
{{- $name := include "patchbay.name" (list . "usage-store") }}
{{- $labels := include "patchbay.labels" (list . "store") }}
{{- $selector := include "patchbay.selector" (list . "store") }}
{{- if $store.url }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
data:
  url: {{ b64enc $store.url | quote }}
{{- end }}
{{- if include "patchbay.startsValkey" . }}
{{- /* A StatefulSet's claims are immutable, so keep the existing size: a new one would fail the upgrade. */}}
{{- $existingClaims := lookup "apps/v1" "StatefulSet" .Release.Namespace $name | dig "spec" "volumeClaimTemplates" list }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- include "patchbay.podLabels" (list . $selector dict) | nindent 8 }}
    spec: {{- include "patchbay.podWithValues" (list (include "patchbay.valkeyPod" .) $store.valkey "store.valkey") | nindent 6 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $store.valkey.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ first $existingClaims | default dict | dig "spec" "resources" "requests" "storage" $store.valkey.size | quote }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports: [{name: valkey, port: 6379, targetPort: valkey}]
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
    - from:
        - podSelector:
            matchLabels: {{- include "patchbay.selector" (list . "gateway") | nindent 14 }}
      ports: [{port: 6379, protocol: TCP}]
{{- end }}
{{- end }}
{{- end }}{{ end }}
