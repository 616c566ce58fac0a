{{- /* Rejects combinations of values in which one would be ignored. */}}
{{- if and .Values.apiKeys.keys .Values.apiKeys.existingSecret }}{{ fail "apiKeys: give keys or existingSecret, not both" }}{{ end }}
{{- if and .Values.hubToken.value .Values.hubToken.existingSecret }}{{ fail "hubToken: give value or existingSecret, not both" }}{{ end }}
{{- if and .Values.cache.ephemeral .Values.cache.existingClaim }}{{ fail "cache: give ephemeral or existingClaim, not both" }}{{ end }}
{{- if and .Values.weights.hubCache (not .Values.weights.existingClaim) }}{{ fail "weights.hubCache: it needs weights.existingClaim" }}{{ end }}
{{- if and (.Values.serviceAccount).annotations (not .Values.serviceAccount.create) }}{{ fail "serviceAccount.annotations: it needs serviceAccount.create" }}{{ end }}
{{- $labels := dict "commonLabels" .Values.commonLabels "gateway.podLabels" .Values.gateway.podLabels }}
{{- range $engine := include "patchbay.engines" . | fromJsonArray }}
{{- $_ := set $labels (printf "recipes.%s.podLabels" .key) .podLabels }}
{{- if and .hubUpdate (not .sharePins) }}{{ fail (printf "recipes.%s.hubUpdate: it needs sharePins" .key) }}{{ end }}
{{- range .extraVolumes }}{{ if eq .name "cache" }}{{ fail (printf "recipes.%s.extraVolumes: the name \"cache\" is taken" $engine.key) }}{{ end }}{{ end }}
{{- end }}
{{- range $valuesPath, $given := $labels }}{{ range $name, $_ := $given }}
{{- if regexMatch "^(patchbay/|app.kubernetes.io/(name|instance|component|version|managed-by)$)" $name }}{{ fail (printf "%s: the chart sets %s itself" $valuesPath $name) }}{{ end }}
{{- end }}{{ end }}
{{- with .Values.store }}
{{- if gt (len (compact (list .url .existingSecret (.valkey).enabled))) 1 }}{{ fail "store: give one of url, existingSecret and valkey.enabled" }}{{ end }}
{{- if and (or .url .existingSecret (.valkey).enabled) (hasKey $.Values.gateway.config "store") }}{{ fail "store: give it, or gateway.config.store, not both" }}{{ end }}
{{- /* Not in the schema, whose message would show the password. */}}
{{- if and .url (not (regexMatch "^(valkey|redis)s?://\\S+$" .url)) }}{{ fail "store.url: write valkey://[[USER]:PASSWORD@]HOST[:PORT][/DB], with valkeys:// for TLS" }}{{ end }}
{{- end }}
