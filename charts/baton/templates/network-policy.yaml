{{- if .Values.networkPolicy.enabled }}
{{- $front := include "baton.front" . }}
{{- $pods := dict }}
{{- range list $front "worker" "etcd" "test" }}
{{- $labels := include "baton.selector" (dict "root" $ "component" .) | fromYaml }}
{{- $_ := set $pods . (dict "podSelector" (dict "matchLabels" $labels)) }}
{{- end }}
{{- $scrapers := .Values.networkPolicy.scrapers }}
{{- $clients := .Values.networkPolicy.clients }}
{{- if and $clients (has (dict "namespaceSelector" dict) $scrapers) }}
{{- fail "a gateway's metrics share a port with its API, so networkPolicy.clients needs networkPolicy.scrapers narrowed too" }}
{{- end }}
{{- /* A rule is who may connect, and to which ports. NCCL chooses its own, so workers get them all. */}}
{{- $rules := dict
  $front (list
    (list (ternary list (append $clients $pods.test) (empty $clients)) (list 8000 8001)))
  "worker" (list
    (list (list (get $pods $front)) (list 8101))
    (list (list $pods.worker) list))
  "etcd" (list
    (list (list (get $pods $front) $pods.worker) (list 2379))
    (list (list $pods.etcd) (list 2379 2380))) }}
{{- $metricsPorts := dict $front 8000 "worker" 8100 "etcd" 2381 }}
{{- range $component := include "baton.components" . | fromJsonArray }}
{{- $it := dict "root" $ "component" $component "suffix" $component }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" $it | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.selector" $it | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range get $rules $component }}
    - from: {{ first . | toJson }}
      ports: [{{ range last . }}{port: {{ . }}}, {{ end }}]
    {{- end }}
    {{- with $scrapers }}
    - from: {{ toJson . }}
      ports: [{port: {{ get $metricsPorts $component }}}]
    {{- end }}
{{- end }}
{{- end }}
