{{/* (list $ ENGINE) */}}
{{- define "patchbay.pinsName" -}}
{{ (last .).name }}-pins
{{- end }}

{{- define "patchbay.pinVolumes" -}}
- {name: patchbay-pins, emptyDir: {}}
- name: patchbay-account
  projected:
    sources:
      - serviceAccountToken: {path: token, expirationSeconds: 600}
      - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
      - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
{{- end }}

{{/*
(list $ ENGINE YAML): appends an init container that copies the pinned commits from the model's ConfigMap to a volume
for the engine. It has the engine's settings, and is the only container with a ServiceAccount token.
*/}}
{{- define "patchbay.withSharedPins" -}}
{{- $root := index . 0 }}{{ $engine := index . 1 }}{{ $pod := fromYaml (last .) -}}
{{- $builtIn := first $pod.containers -}}
{{- $init := pick $builtIn "image" "imagePullPolicy" "securityContext" "env" "envFrom" "resources" "volumeMounts" "terminationMessagePolicy" | deepCopy -}}
{{- $_ := set $init "name" "pin-commits" -}}
{{- $_ := set $init "command" (list "patchbay" "pull" "--no-download") -}}
{{- $_ := set $init "args" (include "patchbay.arguments" (list $root $engine list) | fromYamlArray) -}}
{{- $configMap := dict "name" "PATCHBAY_PINS_CONFIGMAP" "value" (include "patchbay.pinsName" (list $root $engine)) -}}
{{- $generation := dict "name" "PATCHBAY_PINS_GENERATION" "value" (int $engine.hubUpdate | toString) -}}
{{- $_ := set $init "env" (concat ($init.env | default list) (list $configMap $generation)) -}}
{{- $_ := set $init "volumeMounts" (append ($init.volumeMounts | default list) (dict "name" "patchbay-account" "mountPath" "/var/run/secrets/patchbay" "readOnly" true)) -}}
{{- /* As elsewhere in a podSpec, an entry with the same name replaces the chart's. */}}
{{- range $pod.initContainers }}{{ if eq .name $init.name }}{{ $init = dict }}{{ end }}{{ end -}}
{{- with $init }}{{ $_ := set $pod "initContainers" (append ($pod.initContainers | default list) .) }}{{ end -}}
{{- toYaml $pod -}}
{{- end }}

{{/* (list $ ENGINE): the commits that the model's pods have already pinned, as the items of a ConfigMap volume. */}}
{{- define "patchbay.existingPins" -}}
{{- $found := lookup "v1" "ConfigMap" (first .).Release.Namespace (include "patchbay.pinsName" .) -}}
{{- $generation := printf "%d." (int (last .).hubUpdate) -}}
{{- range $key, $text := dig "data" dict $found -}}
{{- if hasPrefix $generation $key }}
{{- $pin := fromJson $text }}
- key: {{ quote $key }}
  path: {{ printf "models--%s/patchbay/%s.json" (replace "/" "--" $pin.repository) (urlquery $pin.revision) | quote }}
{{- end }}
{{- end }}
{{- end }}
