{{- range $name, $settings := (include "baton.workers" . | fromJson).pools }}
{{- $it := dict "root" $ "component" "worker" "pool" $name "suffix" (printf "worker-%s" $name) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" $it | nindent 2 }}
spec:
  {{- if not $settings.autoscaling.enabled }}
  replicas: {{ int $settings.replicas }}
  {{- end }}
  progressDeadlineSeconds: {{ int $settings.startSeconds }}
  strategy:
    rollingUpdate: {{ pick $settings "maxSurge" "maxUnavailable" | toJson }}
  selector:
    matchLabels: {{- include "baton.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.selector" $it | nindent 8 }}
      annotations: {{ toJson $settings.podAnnotations }}
    spec:
      {{- include "baton.workerPod" (dict "root" $ "settings" $settings "env" dict) | nindent 6 }}
---
{{ include "baton.disruptionBudget" $it }}
{{- with $settings.autoscaling }}
{{- if .enabled }}
{{- if not (or .queuedTokens .rejectionsPerSecond) }}
{{- fail (printf "the pool %q has nothing to scale on; set queuedTokens or rejectionsPerSecond" $name) }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "baton.metadata" $it | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "baton.name" $ }}-{{ $it.suffix }}}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: {{ int .scaleDownSeconds }}
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
    scaleUp:
      {{- /* The queue stays long while new workers load, which is no reason to ask for still more. */}}
      policies:
        - {type: Pods, value: 2, periodSeconds: 120}
        - {type: Percent, value: 50, periodSeconds: 120}
  metrics:
    {{- with .queuedTokens }}
    - type: Pods
      pods:
        metric: {name: baton_queued_tokens}
        target: {type: AverageValue, averageValue: "{{ int . }}"}
    {{- end }}
    {{- with .rejectionsPerSecond }}
    - type: External
      external:
        metric:
          name: baton_rejections_per_second
          selector: {matchLabels: {service: {{ include "baton.name" $ }}}}
        target: {type: AverageValue, averageValue: {{ mulf . 1000 | ceil | int }}m}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
