{{- if eq .Values.mode "cluster" }}
{{- $settings := .Values.gateway }}
{{- $it := dict "root" . "component" "gateway" "suffix" "gateway" "settings" $settings }}
{{- $server := dict "root" . "settings" $settings "env" dict "isFront" true }}
{{- $secrets := include "baton.secretFolders" $server | fromYaml }}
{{- $workers := include "baton.workers" . | fromJson }}
{{- $names := list }}
{{- range concat (values $workers.pools) (values $workers.groups) }}
{{- $names = concat $names .names .adapterNames }}
{{- end }}
{{- range $workers.pools }}
{{- if and .autoscaling.enabled (not .autoscaling.minReplicas) }}
{{- $_ := set $server.env "BATON_SCALE_FROM_ZERO_TIMEOUT" (int $settings.scaleFromZeroSeconds) }}
{{- end }}
{{- end }}
{{- $expected := include "baton.repeatFlag" (list "--expect-model" ($names | uniq | sortAlpha)) | fromJsonArray }}
{{ include "baton.deployment" $it }}
  {{- /* Unless it holds requests, a gateway is ready only once a worker is. */}}
  progressDeadlineSeconds: {{ int .Values.worker.startSeconds }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata: {{- include "baton.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "baton.pod" $it | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $settings.preStopSeconds $settings.drainSeconds 10 }}
      containers:
        - name: gateway
          args: {{ concat (list "gateway") $expected $settings.args | toJson }}
          {{- include "baton.server" $server | nindent 10 }}
          resources: {{ toJson $settings.resources }}
          volumeMounts: {{ concat (include "baton.secretMounts" $secrets | fromYamlArray) $settings.volumeMounts | toJson }}
      volumes: {{ concat (include "baton.secretVolumes" $secrets | fromYamlArray) $settings.volumes | toJson }}
---
{{ include "baton.disruptionBudget" $it }}
{{- with $settings.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "baton.metadata" $it | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "baton.name" $ }}-gateway}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int .cpuPercent }}}
{{- end }}
{{- end }}
{{- end }}
