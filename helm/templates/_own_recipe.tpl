{{/*
(list CATALOG ENGINE): a user's recipe as an entry of files/catalog.yaml, which cannot hold it ahead.
The engine and the gateway validate the rest.
*/}}
{{- define "patchbay.ownRecipe" -}}
{{- $catalog := first . }}{{ $engine := last . -}}
{{- $where := printf "recipes.%s.file" $engine.key -}}
{{- $file := fromYaml $engine.file -}}
{{- if or $file.Error (not (kindIs "map" $file.gpus)) (not $file.checkpoint) -}}
  {{- fail (printf "%s: expected the text of a recipe, with `checkpoint` and `gpus`. Pass a file with --set-file. %s" $where ($file.Error | default "")) -}}
{{- end -}}
{{- $variant := eq (toString $file.engine) "omni" | ternary "omni" "text" -}}

{{- $gpus := dict }}{{ $refusals := dict -}}
{{- range $spelling, $given := $file.gpus -}}
  {{- $presets := (get $catalog.gpus (include "patchbay.gpuName" (list $catalog $where $spelling))).presets -}}
  {{- $layouts := list }}{{ $reason := "" -}}
  {{- range kindIs "slice" $given | ternary $given (list ($given | default dict)) -}}
    {{- $nodes := .nodes | default 1 | int -}}
    {{- if .unsupported }}{{ $reason = toString .unsupported | trimSuffix "." -}}
    {{- else if lt $nodes 1 }}{{ fail (printf "%s: `nodes` must be a whole number from 1, not %q" $where (toString .nodes)) -}}
    {{- else }}{{ $layouts = append $layouts (dict "count" (.count | default 1 | int) "nodes" $nodes) }}{{ end -}}
  {{- end -}}
  {{- $widens := and (eq $variant "text") (ne $presets "cpu") -}}
  {{- range $name, $gpu := $catalog.gpus -}}
    {{- if ne $gpu.presets $presets -}}
    {{- else if $layouts }}{{ $_ := set $gpus $name (include "patchbay.ownLayouts" (list $layouts $engine.gpuCount $widens) | fromJson) -}}
    {{- else if $reason }}{{ $_ := set $refusals $name $reason }}{{ end -}}
  {{- end -}}
{{- end -}}

{{- $vllm := $file.vllm | default (get $catalog.vllm $variant | first) | toString -}}
{{- $weights := get $file "weights-gb" | default (get $file "weights_gb") | default 100 | float64 -}}
{{- $size := printf "%dGi" (mulf $weights 1.1 | addf 16 | int) -}}
{{- dict "name" ($file.name | default "" | toString) "engine" $variant "vllm" $vllm "cacheSize" $size "gpus" $gpus "refusals" $refusals | toJson -}}
{{- end }}

{{/*
(list LAYOUTS COUNT WIDENS): the answer for the one count that will be looked up. This repeats a rule of
serving/catalog/layouts.py: the layout of that count, or else the widest smaller one whose nodes divide it.
*/}}
{{- define "patchbay.ownLayouts" -}}
{{- $layouts := first . }}{{ $widens := last . -}}
{{- $count := index . 1 | default (first $layouts).count | int -}}
{{- $chosen := dict "count" 0 "nodes" 0 }}{{ $counts := list -}}
{{- range $layouts -}}
  {{- $counts = append $counts .count -}}
  {{- $fits := or (eq .count $count) (and $widens (lt .count $count) (eq (mod $count .nodes) 0)) -}}
  {{- if and $fits (gt .count $chosen.count) }}{{ $chosen = . }}{{ end -}}
{{- end -}}
{{- dict "counts" $counts "nodes" (dict (toString $count) $chosen.nodes) "wider" (list 0) | toJson -}}
{{- end }}
