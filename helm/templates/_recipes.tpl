{{/* Resolves `recipes` against the catalog. Returns a JSON list with one ENGINE mapping per recipe. */}}
{{- define "patchbay.engines" -}}
{{- $catalog := .Files.Get "files/catalog.yaml" | fromYaml -}}
{{- $engines := list -}}
{{- $usedNames := dict (include "patchbay.name" (list . "gateway")) "the gateway" -}}
{{- if ((.Values.store).valkey).enabled }}{{ $_ := set $usedNames (include "patchbay.name" (list . "usage-store")) "the store" }}{{ end -}}
{{- range $key, $entry := .Values.recipes | default (dict "demo" dict) -}}
  {{- $entry = $entry | default dict -}}
  {{- $engine := deepCopy $.Values.engines -}}
  {{- range $name, $value := $entry }}{{ $_ := set $engine $name $value }}{{ end -}}
  {{- $_ := set $engine "env" (mergeOverwrite dict ($.Values.engines.env | default dict) ($entry.env | default dict)) -}}
  {{- $_ := set $engine "key" $key -}}
  {{- $_ := set $engine "sharePins" (ne (toString $engine.sharePins) "false") -}}
  {{- $_ := set $engine "autoscaling" (include "patchbay.autoscaling" (list $.Values.engines.autoscaling $engine) | fromJson) -}}

  {{- $recipe := get $catalog.recipes (lower $key) -}}
  {{- if $engine.file -}}
    {{- $recipe = include "patchbay.customRecipe" (list $catalog $engine) | fromJson -}}
    {{- $_ := set $engine "reference" (printf "/config/%s.yaml" $key) -}}
  {{- else if $recipe -}}
    {{- $_ := set $engine "reference" (lower $key) -}}
  {{- else if $engine.checkpoint -}}
    {{- $recipe = include "patchbay.checkpointRecipe" (list $catalog $engine $.Values) | fromJson -}}
    {{- $_ := set $engine "noRecipe" true -}}
  {{- else -}}
    {{- fail (printf "recipes.%s: there is no such recipe. Choose from %s, or give a hub id or a folder in recipes.%s.checkpoint, or the text of your own recipe in recipes.%s.file" $key (keys $catalog.recipes | sortAlpha | join ", ") $key $key) -}}
  {{- end -}}
  {{- $_ := set $engine "model" ($recipe.name | default (empty $engine.file | ternary (lower $key) $key)) -}}

  {{- /* `engines.vllm` is for the text recipes: an omni recipe has no choice. */}}
  {{- if eq $recipe.engine "omni" }}{{ $_ := set $engine "vllm" $entry.vllm }}{{ end -}}
  {{- with $engine.vllm }}{{ $_ := set $engine.env "PATCHBAY_VLLM" (trimPrefix "v" .) }}{{ end -}}

  {{- $name := include "patchbay.name" (list $ $key) -}}
  {{- range list $name (print "model " $engine.model) -}}
    {{- if hasKey $usedNames . }}{{ fail (printf "recipes.%s: its name collides with that of %s" $key (get $usedNames .)) }}{{ end -}}
    {{- $_ := set $usedNames . (print "recipes." $key) -}}
  {{- end -}}
  {{- $_ := set $engine "name" $name -}}

  {{- $placement := include "patchbay.placement" (list $catalog $engine $recipe $.Values.gpu) | fromJson -}}
  {{- range $name, $value := $placement }}{{ $_ := set $engine $name $value }}{{ end -}}
  {{- $_ := set $engine "cacheSize" ($engine.cacheSize | default (dig "gpus" $engine.gpu "cacheSize" $recipe.cacheSize $recipe)) -}}
  {{- $engines = append $engines $engine -}}
{{- end -}}
{{- toJson $engines -}}
{{- end }}

{{/* (list CATALOG VALUES_PATH SPELLING): normalizes a GPU's name, such as `RTX 5090` to rtx5090. */}}
{{- define "patchbay.gpuName" -}}
{{- $gpus := (first .).gpus -}}
{{- $name := regexReplaceAll "nvidia|geforce|[^a-z0-9]" (last . | toString | lower) "" -}}
{{- if not (hasKey $gpus $name) -}}
  {{- fail (printf "%s: %q is not a GPU. Choose from %s" (index . 1) (last . | toString) (keys $gpus | sortAlpha | join ", ")) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* (list CATALOG ENGINE RECIPE DEFAULT_GPU): looks up the layout and the image for the GPU that the values name. */}}
{{- define "patchbay.placement" -}}
{{- $catalog := index . 0 }}{{ $engine := index . 1 }}{{ $recipe := index . 2 }}{{ $default := index . 3 -}}
{{- $valuesPath := print "recipes." $engine.key -}}
{{- $runsOn := keys $recipe.gpus | sortAlpha | join ", " -}}
{{- $gpu := "" -}}
{{- if $default }}{{ $gpu = include "patchbay.gpuName" (list $catalog "gpu" $default) }}{{ end -}}
{{- if and (hasKey $recipe.gpus "cpu") (or (not $gpu) (eq $runsOn "cpu")) }}{{ $gpu = "cpu" }}{{ end -}}
{{- with $engine.gpu }}{{ $gpu = include "patchbay.gpuName" (list $catalog (print $valuesPath ".gpu") .) }}{{ end -}}
{{- if not $gpu }}{{ fail (printf "gpu: %s needs one of %s" $valuesPath $runsOn) }}{{ end -}}
{{- $layouts := get $recipe.gpus $gpu -}}
{{- if not $layouts -}}
  {{- $reason := get $recipe.unsupported $gpu | default "the recipe has no entry for this GPU" -}}
  {{- fail (printf "%s: it does not run on %s: %s. It runs on %s" $valuesPath $gpu $reason ($runsOn | default "nothing")) -}}
{{- end -}}

{{- $count := $engine.gpuCount | default (first $layouts.counts) | int -}}
{{- $nodes := dig (toString $count) (index $layouts.wider (mod $count (len $layouts.wider))) $layouts.nodes -}}
{{- if not $nodes -}}
  {{- fail (printf "%s.gpuCount: there is no layout for %d x %s. The recipe has %s" $valuesPath $count $gpu (join ", " $layouts.counts)) -}}
{{- end -}}

{{- $gpuInfo := get $catalog.gpus $gpu -}}
{{- $vllm := $engine.vllm | default $recipe.vllm | trimPrefix "v" -}}
{{- $image := dig $recipe.engine $vllm "" $gpuInfo.images -}}
{{- if not $image -}}
  {{- fail (printf "%s: the %s engine runs on vLLM %s, not on %s" $valuesPath $recipe.engine (get $catalog.vllm $recipe.engine | join " or ") $vllm) -}}
{{- end -}}

{{- $perNode := eq $gpu "cpu" | ternary 0 (div $count $nodes) -}}
{{- dict "gpu" $gpu "product" $gpuInfo.product "image" $image "gpuCount" $count "nodes" $nodes "perNode" $perNode | toJson -}}
{{- end }}

{{/* The users' recipes, as the data of a ConfigMap. */}}
{{- define "patchbay.recipeFiles" -}}
{{- range include "patchbay.engines" . | fromJsonArray }}
{{- if .file }}
{{ printf "%s.yaml" .key | quote }}: {{ trimPrefix "\ufeff" .file | toJson }}
{{- end }}
{{- if .referenceFile }}
{{ printf "%s.json" .key | quote }}: {{ toJson .referenceFile }}
{{- end }}
{{- end }}
{{- end }}
