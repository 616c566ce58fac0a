{{- /* Pairs of values of which one would be ignored. */}}
{{- if and .Values.apiKeys.keys .Values.apiKeys.existingSecret }}{{ fail "apiKeys: give keys or existingSecret, not both" }}{{ end }}
{{- if and .Values.hubToken.value .Values.hubToken.existingSecret }}{{ fail "hubToken: give value or existingSecret, not both" }}{{ end }}
{{- if and .Values.cache.ephemeral .Values.cache.existingClaim }}{{ fail "cache: give ephemeral or existingClaim, not both" }}{{ end }}
{{- if and .Values.weights.hubCache (not .Values.weights.existingClaim) }}{{ fail "weights.hubCache: it needs weights.existingClaim" }}{{ end }}
