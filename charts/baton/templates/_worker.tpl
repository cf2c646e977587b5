{{/* The spec of a pod that runs a model. Takes what baton.pod takes, env, and isRank. */}}
{{- define "baton.workerPod" -}}
{{- $settings := .settings -}}
{{- $isFront := eq .component "server" -}}
{{- $env := merge (dict
  "BATON_DEVICE" (ternary "cuda" "cpu" $settings.gpu)
  "XDG_CACHE_HOME" "/cache"
  "HF_HOME" "/cache/huggingface") .env -}}
{{- $shards := int ($settings.tensorParallelSize | default 1) -}}
{{- with include "baton.flag" (list $settings "tensor-parallel-size") | fromJsonArray -}}
{{- $shards = int (last .) | default $shards -}}
{{- else -}}
{{- if gt $shards 1 }}{{ $_ := set $env "BATON_TENSOR_PARALLEL_SIZE" (toString $shards) }}{{ end -}}
{{- end -}}
{{- if $isFront -}}
{{- $_ := set $env "BATON_SESSION_STORE" (include "baton.etcdEndpoints" .root) -}}
{{- else -}}
{{- $env = merge $env (dict "BATON_ADVERTISE_HOST" "$(POD_IP)" "BATON_ROLE" $settings.role) -}}
{{- end -}}
{{- $server := dict "root" .root "settings" $settings "env" $env "isFront" $isFront -}}
{{- $secrets := include "baton.secretFolders" $server | fromYaml -}}
{{- $args := list (ternary "serve" "worker" $isFront) (replace "$" "$$" $settings.model) | compact -}}
{{- if and $settings.servedModelName (not (include "baton.flag" (list $settings "served-model-name") | fromJsonArray)) -}}
{{- $args = concat $args (include "baton.repeatFlag" (list "--served-model-name" $settings.names) | fromJsonArray) -}}
{{- end -}}
{{- with and $settings.model $settings.lora -}}
{{- if .enabled -}}
{{- $args = concat $args (list "--enable-lora" (printf "--max-lora-rank=%d" (int .maxRank))) -}}
{{- with .maxLoras }}{{ $args = append $args (printf "--max-loras=%d" (int .)) }}{{ end -}}
{{- range $name, $path := .modules -}}
{{- $args = append $args (printf "--lora-modules=%s=%s" $name $path | replace "$" "$$") -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- $resources := deepCopy $settings.resources -}}
{{- if $settings.gpu -}}
{{- $resources = merge $resources (dict "limits" (dict $settings.gpuResource $shards)) -}}
{{- end -}}
{{ include "baton.pod" . }}
terminationGracePeriodSeconds: {{ add (ternary .root.Values.gateway.preStopSeconds 0 $isFront) $settings.drainSeconds 10 }}
containers:
  - name: {{ .component }}
    args: {{ concat $args $settings.args | toJson }}
    {{- include "baton.server" $server | nindent 4 }}
      {{- if .isRank }}
      - name: BATON_DATA_PARALLEL_RANK
        valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
      {{- end }}
      {{- with $settings.hfTokenSecret }}
      {{- include "baton.secretEnv" (list "HF_TOKEN" . "token") | nindent 6 }}
      {{- end }}
    resources: {{ toJson $resources }}
    volumeMounts:
      - {name: cache, mountPath: /cache}
      - {name: shared-memory, mountPath: /dev/shm}
      - {name: scratch, mountPath: /tmp}
      {{- include "baton.secretMounts" $secrets | indent 6 }}
      {{- range $settings.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
volumes:
  - {{ merge (dict "name" "cache") ($settings.cacheVolume | default (dict "emptyDir" dict)) | toJson }}
  - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ $settings.sharedMemory | quote }}}}
  - {name: scratch, emptyDir: {}}
  {{- include "baton.secretVolumes" $secrets | indent 2 }}
  {{- range $settings.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}
