{{/* Resolves `recipes` against the catalog, as JSON: one mapping for each, with all that the templates need. */}}
{{- define "patchbay.engines" -}}
{{- $catalog := .Files.Get "files/catalog.yaml" | fromYaml -}}
{{- $engines := list -}}
{{- $taken := dict (include "patchbay.name" (list . "gateway")) "the gateway" -}}
{{- range $key, $entry := .Values.recipes | default (dict "demo" dict) -}}
  {{- $entry = $entry | default dict -}}
  {{- $engine := deepCopy $.Values.engines -}}
  {{- range $name, $value := $entry }}{{ $_ := set $engine $name $value }}{{ end -}}
  {{- $_ := set $engine "env" (mergeOverwrite dict ($.Values.engines.env | default dict) ($entry.env | default dict)) -}}
  {{- $_ := set $engine "key" $key -}}

  {{- $recipe := get $catalog.recipes (lower $key) -}}
  {{- if $engine.file -}}
    {{- $recipe = include "patchbay.ownRecipe" (list $catalog $key $engine.file) | fromJson -}}
    {{- $_ := set $engine "reference" (printf "/config/%s.yaml" $key) -}}
  {{- else if $recipe -}}
    {{- $_ := set $engine "reference" (lower $key) -}}
  {{- else -}}
    {{- fail (printf "recipes.%s: there is no such recipe. Choose from %s, or give the text of your own in recipes.%s.file" $key (keys $catalog.recipes | sortAlpha | join ", ") $key) -}}
  {{- end -}}
  {{- $_ := set $engine "model" ($recipe.name | default (empty $engine.file | ternary (lower $key) $key)) -}}
  {{- $_ := set $engine "cacheSize" ($engine.cacheSize | default $recipe.cacheSize) -}}

  {{- /* `engines.vllm` is for the text recipes: an omni recipe has no choice. */}}
  {{- if eq (toString $recipe.engine) "omni" }}{{ $_ := set $engine "vllm" $entry.vllm }}{{ end -}}
  {{- with $engine.vllm }}{{ $_ := set $engine.env "PATCHBAY_VLLM" (trimPrefix "v" .) }}{{ end -}}

  {{- $name := include "patchbay.name" (list $ $key) -}}
  {{- range list $name (print "model " $engine.model) -}}
    {{- if hasKey $taken . }}{{ fail (printf "recipes.%s: its name collides with that of %s" $key (get $taken .)) }}{{ end -}}
    {{- $_ := set $taken . (print "recipes." $key) -}}
  {{- end -}}
  {{- $_ := set $engine "name" $name -}}

  {{- $placement := include "patchbay.placement" (list $catalog $engine $recipe $.Values.gpu) | fromJson -}}
  {{- range $name, $value := $placement }}{{ $_ := set $engine $name $value }}{{ end -}}
  {{- $engines = append $engines $engine -}}
{{- end -}}
{{- toJson $engines -}}
{{- end }}

{{/* (list CATALOG WHERE SPELLING): `RTX 5090` as rtx5090. */}}
{{- define "patchbay.gpuName" -}}
{{- $gpus := (first .).gpus -}}
{{- $name := regexReplaceAll "nvidia|geforce|[^a-z0-9]" (last . | toString | lower) "" -}}
{{- if not (hasKey $gpus $name) -}}
  {{- fail (printf "%s: %q is not a GPU. Choose from %s" (index . 1) (last . | toString) (keys $gpus | sortAlpha | join ", ")) -}}
{{- end -}}
{{- $name -}}
{{- end }}

{{/* (list CATALOG KEY TEXT): a user's recipe in the catalog's form. The engine and the gateway validate the rest. */}}
{{- define "patchbay.ownRecipe" -}}
{{- $catalog := first . -}}
{{- $where := printf "recipes.%s.file" (index . 1) -}}
{{- $file := fromYaml (last .) -}}
{{- if or $file.Error (not (kindIs "map" $file.gpus)) (not $file.checkpoint) -}}
  {{- fail (printf "%s: expected the text of a recipe, with `checkpoint` and `gpus`. Pass a file with --set-file. %s" $where ($file.Error | default "")) -}}
{{- end -}}
{{- $gpus := dict -}}
{{- range $spelling, $given := $file.gpus -}}
  {{- $presets := (get $catalog.gpus (include "patchbay.gpuName" (list $catalog $where $spelling))).presets -}}
  {{- $layouts := list -}}
  {{- range kindIs "slice" $given | ternary $given (list ($given | default dict)) -}}
    {{- if not .unsupported }}{{ $layouts = append $layouts (dict "count" (.count | default 1 | int) "nodes" (.nodes | default 1 | int)) }}{{ end -}}
  {{- end -}}
  {{- range $name, $gpu := $catalog.gpus -}}
    {{- if and $layouts (eq $gpu.presets $presets) }}{{ $_ := set $gpus $name $layouts }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- $weights := get $file "weights-gb" | default (get $file "weights_gb") | default 100 | float64 -}}
{{- $size := printf "%dGi" (mulf $weights 1.1 | addf 16 | int) -}}
{{- dict "name" ($file.name | default "" | toString) "engine" $file.engine "vllm" $file.vllm "gpus" $gpus "cacheSize" $size | toJson -}}
{{- end }}

{{/* (list CATALOG ENGINE RECIPE DEFAULT_GPU): the GPU, the image and the layout, as `patchbay serve` would choose. */}}
{{- define "patchbay.placement" -}}
{{- $catalog := index . 0 }}{{ $engine := index . 1 }}{{ $recipe := index . 2 }}{{ $default := index . 3 -}}
{{- $where := print "recipes." $engine.key -}}
{{- $runsOn := keys $recipe.gpus | sortAlpha | join ", " -}}
{{- $gpu := "" -}}
{{- if $default }}{{ $gpu = include "patchbay.gpuName" (list $catalog "gpu" $default) }}{{ end -}}
{{- if and (hasKey $recipe.gpus "cpu") (or (not $gpu) (eq $runsOn "cpu")) }}{{ $gpu = "cpu" }}{{ end -}}
{{- with $engine.gpu }}{{ $gpu = include "patchbay.gpuName" (list $catalog (print $where ".gpu") .) }}{{ end -}}
{{- if not $gpu }}{{ fail (printf "gpu: %s needs one of %s" $where $runsOn) }}{{ end -}}
{{- $layouts := get $recipe.gpus $gpu -}}
{{- if not $layouts }}{{ fail (printf "%s: it does not run on %s, but on %s. `patchbay recipes` says why" $where $gpu $runsOn) }}{{ end -}}

{{- $count := $engine.gpuCount | default (first $layouts).count | int -}}
{{- $widens := and (ne $gpu "cpu") (ne (toString $recipe.engine) "omni") -}}
{{- $chosen := dict "count" 0 -}}
{{- $counts := list -}}
{{- range $layouts -}}
  {{- $counts = append $counts (int .count) -}}
  {{- $fits := or (eq (int .count) $count) (and $widens (lt (int .count) $count) (eq (mod $count .nodes) 0)) -}}
  {{- if and $fits (gt (int .count) (int $chosen.count)) }}{{ $chosen = . }}{{ end -}}
{{- end -}}
{{- if not $chosen.count -}}
  {{- fail (printf "%s.gpuCount: there is no layout for %d x %s. The recipe has %s" $where $count $gpu (join ", " $counts)) -}}
{{- end -}}

{{- $card := get $catalog.gpus $gpu -}}
{{- $image := print $card.presets (include "patchbay.imageEnding" (list $catalog $engine $recipe)) -}}
{{- $perNode := eq $gpu "cpu" | ternary 0 (div $count $chosen.nodes) -}}
{{- dict "gpu" $gpu "product" $card.product "image" $image "gpuCount" $count "nodes" $chosen.nodes "perNode" $perNode | toJson -}}
{{- end }}

{{/* (list CATALOG ENGINE RECIPE): what follows the GPU in the image's tag. */}}
{{- define "patchbay.imageEnding" -}}
{{- $catalog := index . 0 }}{{ $engine := index . 1 }}{{ $recipe := index . 2 -}}
{{- $variant := eq (toString $recipe.engine) "omni" | ternary "omni" "text" -}}
{{- $releases := get $catalog.vllm $variant -}}
{{- $vllm := $engine.vllm | default $recipe.vllm | default (first $releases) | toString | trimPrefix "v" -}}
{{- if not (has $vllm $releases) -}}
  {{- fail (printf "recipes.%s: the %s engine runs on vLLM %s, not on %s" $engine.key $variant (join " or " $releases) $vllm) -}}
{{- end -}}
{{- if eq $variant "omni" }}-omni{{ end -}}
{{- if ne $vllm (first $releases) }}-vllm{{ $vllm }}{{ end -}}
{{- end }}

{{/* The users' recipes, as the data of a ConfigMap. */}}
{{- define "patchbay.recipeFiles" -}}
{{- range include "patchbay.engines" . | fromJsonArray }}
{{- if .file }}
{{ printf "%s.yaml" .key | quote }}: {{ trimPrefix "\ufeff" .file | toJson }}
{{- end }}
{{- end }}
{{- end }}
