{{/*
(list CATALOG ENGINE): converts a user's recipe to the form of an entry in files/catalog.yaml.
The engine and the gateway validate the rest.
*/}}
{{- define "patchbay.customRecipe" -}}
{{- $catalog := first . }}{{ $engine := last . -}}
{{- $valuesPath := printf "recipes.%s.file" $engine.key -}}
{{- $file := fromYaml $engine.file -}}
{{- if or $file.Error (not (kindIs "map" $file.gpus)) (not $file.checkpoint) -}}
  {{- fail (printf "%s: expected the text of a recipe, with `checkpoint` and `gpus`. Pass a file with --set-file. %s" $valuesPath ($file.Error | default "")) -}}
{{- end -}}
{{- $variant := eq (toString $file.engine) "omni" | ternary "omni" "text" -}}

{{- $gpus := dict }}{{ $unsupported := dict -}}
{{- range $spelling, $given := $file.gpus -}}
  {{- $presets := (get $catalog.gpus (include "patchbay.gpuName" (list $catalog $valuesPath $spelling))).presets -}}
  {{- $layouts := list }}{{ $reason := "" -}}
  {{- range kindIs "slice" $given | ternary $given (list ($given | default dict)) -}}
    {{- $nodes := .nodes | default 1 | int -}}
    {{- if .unsupported }}{{ $reason = toString .unsupported | trimSuffix "." -}}
    {{- else if lt $nodes 1 }}{{ fail (printf "%s: `nodes` must be a whole number from 1, not %q" $valuesPath (toString .nodes)) -}}
    {{- else }}{{ $layouts = append $layouts (dict "count" (.count | default 1 | int) "nodes" $nodes) }}{{ end -}}
  {{- end -}}
  {{- $canWiden := and (eq $variant "text") (ne $presets "cpu") -}}
  {{- range $name, $gpu := $catalog.gpus -}}
    {{- if ne $gpu.presets $presets -}}
    {{- else if $layouts }}{{ $_ := set $gpus $name (include "patchbay.customLayouts" (list $layouts $engine.gpuCount $canWiden) | fromJson) -}}
    {{- else if $reason }}{{ $_ := set $unsupported $name $reason }}{{ end -}}
  {{- end -}}
{{- end -}}

{{- $vllm := $file.vllm | default (get $catalog.vllm $variant | first) | toString -}}
{{- $weights := get $file "weights-gb" | default (get $file "weights_gb") | default 100 | float64 -}}
{{- $size := printf "%dGi" (mulf $weights 1.1 | addf 16 | int) -}}
{{- dict "name" ($file.name | default "" | toString) "engine" $variant "vllm" $vllm "cacheSize" $size "gpus" $gpus "unsupported" $unsupported | toJson -}}
{{- end }}

{{/*
(list LAYOUTS COUNT CAN_WIDEN): the catalog entry for the one GPU count that will be looked up.
It takes the layout with that count, or else the widest smaller one whose node count divides it. This repeats a rule in
serving/catalog/layouts.py, and tests/deploy/chart/test_recipes.py checks that the two agree.
*/}}
{{- define "patchbay.customLayouts" -}}
{{- $layouts := first . }}{{ $canWiden := last . -}}
{{- $count := index . 1 | default (first $layouts).count | int -}}
{{- $chosen := dict "count" 0 "nodes" 0 }}{{ $counts := list -}}
{{- range $layouts -}}
  {{- $counts = append $counts .count -}}
  {{- $fits := or (eq .count $count) (and $canWiden (lt .count $count) (eq (mod $count .nodes) 0)) -}}
  {{- if and $fits (gt .count $chosen.count) }}{{ $chosen = . }}{{ end -}}
{{- end -}}
{{- dict "counts" $counts "nodes" (dict (toString $count) $chosen.nodes) "wider" (list 0) | toJson -}}
{{- end }}
