{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.serviceMonitor }}
{{- range $component := include "baton.components" . | fromJsonArray }}
{{- $it := dict "root" $ "component" $component "suffix" $component "labels" $monitoring.labels }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "baton.metadata" $it | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "baton.selector" $it | nindent 6 }}
  endpoints:
    - port: {{ ternary "metrics" "http" (eq $component "etcd") }}
      interval: {{ $monitoring.interval }}
      {{- if and $.Values.tls.secret (ne $component "etcd") }}
      scheme: https
      tlsConfig:
        serverName: {{ include "baton.serverName" $ | quote }}
        ca: {secret: {name: {{ $.Values.tls.secret | quote }}, key: ca.crt}}
      {{- end }}
      relabelings:
        - {action: replace, targetLabel: baton_cluster, replacement: {{ include "baton.cluster" $ | quote }}}
        - {action: replace, targetLabel: pool, sourceLabels: [__meta_kubernetes_pod_label_baton_pool]}
{{- end }}
{{- end }}
{{- if $monitoring.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "baton.metadata" (dict "root" . "labels" $monitoring.labels) | nindent 2 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace `baton_cluster!=""` (printf "baton_cluster=%q" (include "baton.cluster" .)) | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "baton.metadata" (dict "root" . "suffix" "dashboard" "labels" (dict "grafana_dashboard" "1")) | nindent 2 }}
data:
  baton.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
