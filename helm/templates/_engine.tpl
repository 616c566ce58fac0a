{{/* (list $ ENGINE) */}}
{{- define "patchbay.engineSelector" -}}
{{ include "patchbay.selector" (list (first .) "engine") }}
patchbay/engine: {{ (last .).name }}
{{- end }}

{{/* (list $ ENGINE ROLE) */}}
{{- define "patchbay.roleSelector" -}}
{{ include "patchbay.engineSelector" (initial .) }}
patchbay/role: {{ last . }}
{{- end }}

{{/* (list $ ENGINE EXTRA_ARGUMENTS): the arguments that `patchbay serve`, `check` and `pull` share. */}}
{{- define "patchbay.arguments" -}}
{{- $root := index . 0 }}{{ $engine := index . 1 -}}
- {{ include "patchbay.literal" ($engine.reference | default $engine.checkpoint) }}
- --gpu={{ $engine.gpu }}
{{- if $engine.perNode }}
- --gpu-count={{ int $engine.gpuCount }}
{{- end }}
{{- range $name := empty $engine.noRecipe | ternary (list "checkpoint" "revision") (list "revision") }}
{{- with get $engine $name }}
- {{ include "patchbay.literal" (printf "--%s=%s" $name .) }}
{{- end }}
{{- end }}
{{- range index . 2 }}
- {{ quote . }}
{{- end }}
- --
- --shutdown-timeout={{ int $root.Values.drainSeconds }}
{{- range $engine.flags }}
- {{ include "patchbay.literal" . }}
{{- end }}
{{- end }}

{{/* (list $ ENGINE HUB_TOKEN_SECRET) */}}
{{- define "patchbay.engineEnv" -}}
{{- $values := (index . 0).Values }}{{ $env := deepCopy (index . 1).env -}}
{{- if $values.weights.offline }}{{ $env = merge $env (dict "HF_HUB_OFFLINE" "1") }}{{ end -}}
{{- if $values.weights.hubCache }}{{ $env = merge $env (dict "HF_HUB_CACHE" "/models") }}{{ end -}}
{{- if not (hasKey $env "HF_TOKEN") -}}
- name: HF_TOKEN
  valueFrom:
    secretKeyRef:
      name: {{ $values.hubToken.existingSecret | default (index . 2) | quote }}
      key: token
      optional: {{ empty $values.hubToken.existingSecret }}
{{- end }}
{{- range $name, $value := $env }}
{{- /* vLLM parses boolean variables with int(). */}}
{{- if kindIs "bool" $value }}{{ $value = ternary 1 0 $value }}{{ end }}
- {name: {{ quote $name }}, value: {{ include "patchbay.literal" $value }}}
{{- end }}
{{- end }}

{{/* (list $ ENGINE) */}}
{{- define "patchbay.engineMounts" -}}
- {name: cache, mountPath: /cache}
- {name: shm, mountPath: /dev/shm}
{{- if (first .).Values.weights.existingClaim }}
- {name: weights, mountPath: /models, readOnly: true}
{{- end }}
{{- if (last .).file }}
- {name: config, mountPath: /config, readOnly: true}
{{- end }}
{{- end }}

{{/* (list $ ENGINE CONFIG_MAP): an engine's volumes, other than the cache. */}}
{{- define "patchbay.engineVolumes" -}}
{{- $engine := index . 1 -}}
- {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ mul 4 (max 1 $engine.perNode) }}Gi}}
{{- with (first .).Values.weights.existingClaim }}
- {name: weights, persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}}
{{- end }}
{{- if $engine.file }}
- {name: config, configMap: {name: {{ last . }}}}
{{- end }}
{{- end }}

{{/* (list $ ENGINE) */}}
{{- define "patchbay.cacheClaims" -}}
{{- $root := first . }}{{ $engine := last . }}{{ $cache := $root.Values.cache -}}
{{- if not (or $cache.existingClaim $cache.ephemeral) -}}
{{- /* A StatefulSet's claims are immutable, so keep the existing size: a new one would fail the upgrade. */}}
{{- $existingClaims := lookup "apps/v1" "StatefulSet" $root.Release.Namespace $engine.name | dig "spec" "volumeClaimTemplates" list -}}
volumeClaimTemplates:
  - metadata: {name: cache}
    spec:
      accessModes: [ReadWriteOnce]
      {{- with $cache.storageClass }}
      storageClassName: {{ quote . }}
      {{- end }}
      resources:
        requests:
          storage: {{ first $existingClaims | default dict | dig "spec" "resources" "requests" "storage" $engine.cacheSize | quote }}
{{- end -}}
{{- end }}

{{/* (list $ ENGINE ROLE): a pod template. The leader serves; a worker is another node of the same engine. */}}
{{- define "patchbay.engineTemplate" -}}
{{- $root := index . 0 }}{{ $engine := index . 1 -}}
{{- $annotations := deepCopy ($engine.podAnnotations | default dict) -}}
{{- with $engine.file }}{{ $_ := set $annotations "patchbay/recipe-digest" (sha256sum .) }}{{ end -}}
metadata:
  labels: {{- include "patchbay.podLabels" (list $root (include "patchbay.roleSelector" .) $engine.podLabels) | nindent 4 }}
  annotations: {{ toJson $annotations }}
spec:
  {{- $pod := include "patchbay.podWithValues" (list (include "patchbay.enginePod" .) $engine (print "recipes." $engine.key)) }}
  {{- if $engine.sharePins }}{{ $pod = include "patchbay.withSharedPins" (list $root $engine $pod) }}{{ end }}
  {{- $pod | nindent 2 }}
{{- end }}

{{- define "patchbay.enginePod" -}}
{{- $root := index . 0 }}{{ $engine := index . 1 }}{{ $values := $root.Values -}}
{{- $gpus := int $engine.perNode }}{{ $multiNode := gt (int $engine.nodes) 1 -}}
{{- $preStopSeconds := include "patchbay.enginePreStopSeconds" . -}}
{{- $resources := dict "requests" (dict "cpu" "1" "memory" "4Gi") -}}
{{- if $gpus -}}
  {{- /* A core for the server, one for the scheduler and one for each worker. */}}
  {{- $requests := dict "cpu" (add 2 $gpus) "memory" (printf "%dGi" (mul 16 $gpus)) -}}
  {{- $resources = dict "requests" $requests "limits" (dict "nvidia.com/gpu" $gpus) -}}
{{- end -}}
{{ include "patchbay.podDefaults" $root }}
terminationGracePeriodSeconds: {{ add $preStopSeconds $values.drainSeconds 20 }}
{{- with $engine.nodeSelector | default (ternary (dict "nvidia.com/gpu.product" $engine.product) dict (gt $gpus 0)) }}
nodeSelector: {{ toJson . }}
{{- end }}
{{ include "patchbay.topologySpread" (list (include "patchbay.roleSelector" .) $engine.spreadOver $engine.spreadStrictly) }}
tolerations:
  {{- if $gpus }}
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  {{- end }}
  {{- range $engine.tolerations }}
  - {{ toJson . }}
  {{- end }}
containers:
  - name: engine
    {{- include "patchbay.containerDefaults" (list $root $engine.image) | nindent 4 }}
    args:
      {{- $extra := ternary (list "--leader=$(LWS_LEADER_ADDRESS)" "--node-rank=$(LWS_WORKER_INDEX)") list $multiNode }}
      {{- if $engine.noRecipe }}{{ $extra = append $extra (print "--name=" $engine.model) }}{{ end }}
      {{- include "patchbay.arguments" (list $root $engine $extra) | nindent 6 }}
    env:
      {{- include "patchbay.engineEnv" (list $root $engine (include "patchbay.name" (list $root "hub-token"))) | nindent 6 }}
      {{- if not (hasKey $engine.env "VLLM_API_KEY") }}
      {{- include "patchbay.engineKeyEnv" (list $root "VLLM_API_KEY") | nindent 6 }}
      {{- end }}
      {{- if and $multiNode (not (hasKey $engine.env "VLLM_HOST_IP")) }}
      - {name: VLLM_HOST_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
      {{- end }}
      {{- if $engine.sharePins }}
      - {name: PATCHBAY_PINS, value: /var/run/patchbay-pins}
      {{- end }}
    resources:
      {{- include "patchbay.merge" (list (toYaml $resources) $engine.resources) | nindent 6 }}
    volumeMounts:
      {{- include "patchbay.engineMounts" (list $root $engine) | nindent 6 }}
      {{- if $engine.sharePins }}
      - {name: patchbay-pins, mountPath: /var/run/patchbay-pins}
      {{- end }}
    terminationMessagePolicy: FallbackToLogsOnError
    {{- if eq (last .) "leader" }}
    ports: [{name: http, containerPort: 8000}]
    startupProbe:
      httpGet: {path: /health, port: http}
      periodSeconds: 5
      timeoutSeconds: 5
      failureThreshold: {{ div (add $values.startupSeconds 4) 5 }}
    readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 3}
    livenessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 20, timeoutSeconds: 20, failureThreshold: 6}
    lifecycle: {preStop: {exec: {command: [sleep, {{ quote $preStopSeconds }}]}}}
    {{- else }}
    {{- /* The leader cannot finish its streams without its workers. */}}
    lifecycle:
      preStop: {exec: {command: [sh, -c, 'while patchbay-healthy /health "$LWS_LEADER_ADDRESS"; do sleep 2; done']}}
    {{- end }}
volumes:
  {{- include "patchbay.engineVolumes" (list $root $engine (include "patchbay.name" (list $root "config"))) | nindent 2 }}
  {{- if $engine.sharePins }}{{ include "patchbay.pinVolumes" . | nindent 2 }}{{ end }}
  {{- if $values.cache.existingClaim }}
  - {name: cache, persistentVolumeClaim: {claimName: {{ quote $values.cache.existingClaim }}}}
  {{- else if $values.cache.ephemeral }}
  - {name: cache, emptyDir: {}}
  {{- end }}
{{- end }}
