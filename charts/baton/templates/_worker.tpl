{{/* The spec of a worker's pod. Takes root, settings, env, and isRank. */}}
{{- define "baton.workerPod" -}}
{{- $settings := .settings -}}
{{- $secrets := include "baton.secretFolders" .root | fromYaml -}}
{{- $env := merge (dict
  "BATON_ADVERTISE_HOST" "$(POD_IP)"
  "BATON_ROLE" $settings.role
  "BATON_DEVICE" (ternary "cuda" "cpu" $settings.gpu)
  "XDG_CACHE_HOME" "/cache"
  "HF_HOME" "/cache/huggingface") .env -}}
{{- with $settings.servedModelName }}{{ $_ := set $env "BATON_SERVED_MODEL_NAME" . }}{{ end -}}
{{- $resources := deepCopy $settings.resources -}}
{{- if $settings.gpu -}}
{{- $resources = merge $resources (dict "limits" (dict $settings.gpuResource 1)) -}}
{{- end -}}
{{ include "baton.pod" . }}
terminationGracePeriodSeconds: {{ add $settings.drainSeconds 10 }}
containers:
  - name: worker
    args: {{ concat (list "worker" $settings.model) $settings.args | toJson }}
    {{- include "baton.server" (dict "root" .root "settings" $settings "env" $env "httpPort" 8100 "grpcPort" 8101) | nindent 4 }}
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
