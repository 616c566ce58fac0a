{{/*
(list CATALOG ENGINE VALUES): builds an entry like those in files/catalog.yaml for a checkpoint with no recipe.
A pod claims its GPUs before the engine can read the checkpoint, so the count is the user's, or 1.
*/}}
{{- define "patchbay.checkpointRecipe" -}}
{{- $catalog := index . 0 }}{{ $engine := index . 1 }}{{ $values := index . 2 -}}
{{- $valuesPath := printf "recipes.%s.checkpoint" $engine.key }}{{ $checkpoint := $engine.checkpoint -}}
{{- $isFolder := hasPrefix "/" $checkpoint -}}
{{- if or (hasKey $catalog.recipes (lower $checkpoint)) (regexMatch "(?i)\\.ya?ml$" $checkpoint) -}}
  {{- fail (printf "%s: %q is a recipe. Use a shipped recipe's name as the key, or pass a file as recipes.%s.file" $valuesPath $checkpoint $engine.key) -}}
{{- else if not (or $isFolder (regexMatch "^\\w[\\w.-]*(/\\w[\\w.-]*)?$" $checkpoint)) -}}
  {{- fail (printf "%s: %q is neither a hub id, such as ORG/MODEL, nor a folder's absolute path in the pod" $valuesPath $checkpoint) -}}
{{- else if and (regexMatch "^/models(/|$)" $checkpoint) (not (or $values.weights.existingClaim $engine.extraVolumeMounts $engine.podSpec)) -}}
  {{- fail (printf "%s: nothing is mounted at /models. Set weights.existingClaim" $valuesPath) -}}
{{- end -}}

{{- $count := $engine.gpuCount | default 1 | int }}{{ $gpus := dict -}}
{{- range $name, $gpu := $catalog.gpus -}}
  {{- /* The GPUs' memory bounds the size of any weights that can load. Only small models run on the CPU. */}}
  {{- $weights := $isFolder | ternary 0 (div (mul $count $gpu.memoryMib) 1024 | max 16) -}}
  {{- $layouts := dict "counts" (list 1) "nodes" (dict "1" 1) "wider" (list (eq $name "cpu" | ternary 0 1)) -}}
  {{- $_ := set $gpus $name (set $layouts "cacheSize" (printf "%dGi" (add $weights 16))) -}}
{{- end -}}
{{- dict "name" $engine.key "engine" "text" "vllm" (first $catalog.vllm.text) "gpus" $gpus | toJson -}}
{{- end }}
