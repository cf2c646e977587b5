{{- $pools := (include "baton.workers" . | fromJson).pools }}
{{- $component := ternary "server" "worker" (eq .Values.mode "serve") }}
{{- range $name, $settings := $pools }}
{{- if eq $component "server" }}
{{- if ne $settings.role "both" }}
{{- fail (printf "the pool %q has the role %s, which needs mode: cluster" $name $settings.role) }}
{{- end }}
{{- if ne (sortAlpha $settings.names | toJson) ((keys $pools | sortAlpha | first | get $pools).names | sortAlpha | toJson) }}
{{- fail "with mode: serve any pod may get any request, so all pools need the same served names; install a release for each model" }}
{{- end }}
{{- end }}
{{- $it := dict "root" $ "component" $component "pool" $name "suffix" (printf "%s-%s" $component $name) "settings" $settings "env" dict }}
---
{{ include "baton.deployment" $it }}
  progressDeadlineSeconds: {{ int $settings.startSeconds }}
  strategy:
    rollingUpdate: {{ pick $settings "maxSurge" "maxUnavailable" | toJson }}
  template:
    metadata: {{- include "baton.podMetadata" $it | nindent 6 }}
    spec:
      {{- include "baton.workerPod" $it | nindent 6 }}
---
{{ include "baton.disruptionBudget" $it }}
{{- if $settings.autoscaling.enabled }}
---
{{ include "baton.autoscaler" $it }}
{{- end }}
{{- end }}
