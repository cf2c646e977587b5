{{- $workers := include "baton.workers" . | fromJson }}
{{- $models := list }}
{{- range concat (values $workers.pools) (values $workers.groups) }}
{{- $generates := not (has "pooling" (include "baton.flag" (list . "runner") | fromJsonArray)) }}
{{- if and .names $generates (or .replicas .autoscaling.enabled) }}
{{- $models = append $models (first .names) }}
{{- end }}
{{- end }}
{{- $it := dict "root" . "component" "test" "suffix" "test" "settings" (pick .Values.gateway "schedulerName" "nodeSelector" "tolerations" "podSecurityContext" "securityContext") }}
{{- $secrets := dict "tls" .Values.tls.secret }}
{{- $scheme := ternary "http" "https" (empty .Values.tls.secret) }}
{{- $url := printf "%s://%s:%d" $scheme (include "baton.name" .) (int .Values.gateway.service.grpcPort) }}
{{- if $models }}
apiVersion: v1
kind: Pod
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  {{- include "baton.pod" $it | nindent 2 }}
  restartPolicy: Never
  containers:
    {{- range $index, $model := $models | uniq | sortAlpha }}
    - name: model-{{ $index }}
      {{- include "baton.image" $it | nindent 6 }}
      args:
        - bench
        - --url={{ $url }}
        - {{ printf "--model=%s" (replace "$" "$$" $model) | quote }}
        - --requests=2
        - --concurrency=1
        - --warmup=0s
        - --prompt-tokens=16
        - --output-tokens=4
        {{- /* A model that is scaled to zero cannot say how many tokens it has. */}}
        - --vocab-size=256
      env:
        - {name: BATON_LOG_LEVEL, value: warn}
        {{- with include "baton.apiKeySecret" $ }}
        {{- include "baton.secretEnv" (list "BATON_API_KEY" . "key") | nindent 8 }}
        {{- end }}
        {{- if $.Values.tls.secret }}
        {{- range $name, $value := include "baton.tlsEnv" $ | fromYaml }}
        - {name: {{ $name }}, value: {{ $value | quote }}}
        {{- end }}
        {{- end }}
      resources:
        requests: {cpu: 100m, memory: 64Mi}
        limits: {memory: 256Mi}
      volumeMounts: {{- include "baton.secretMounts" $secrets | default " []" | indent 8 }}
    {{- end }}
  volumes: {{- include "baton.secretVolumes" $secrets | default " []" | indent 4 }}
{{- end }}
