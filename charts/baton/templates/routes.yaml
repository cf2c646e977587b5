{{- $it := dict "root" . "component" (include "baton.front" .) }}
{{- $name := include "baton.name" . }}
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .tls }}
  tls: {{ toJson . }}
  {{- end }}
  rules:
    {{- range .hosts | default (list "") }}
    - host: {{ quote . }}
      http:
        paths:
          {{- range $.Values.ingress.paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend: {service: {name: {{ quote $name }}, port: {name: http}}}
          {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- with .Values.httpRoute }}
{{- if .enabled }}
{{- if not .parentRefs }}{{ fail "httpRoute needs parentRefs, such as [{name: my-gateway}]" }}{{ end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        {{- range .paths }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      backendRefs:
        {{- if $.Values.inferencePool.enabled }}
        - {group: inference.networking.k8s.io, kind: InferencePool, name: {{ quote $name }}}
        {{- else }}
        - {name: {{ quote $name }}, port: {{ int $.Values.gateway.service.httpPort }}}
        {{- end }}
      {{- with .timeout }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
{{- end }}
{{- end }}
{{- with .Values.inferencePool }}
{{- if .enabled }}
{{- if ne $.Values.mode "serve" }}
{{- fail "an InferencePool chooses among pods that each serve the model, which is what gateways do in a cluster; set mode: serve" }}
{{- end }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {{- include "baton.metadata" $it | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "baton.selector" $it | nindent 6 }}
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    name: {{ .endpointPicker.name | default (printf "%s-epp" $name) | quote }}
    port: {number: {{ int .endpointPicker.port }}}
    failureMode: {{ .endpointPicker.failureMode }}
{{- end }}
{{- end }}
