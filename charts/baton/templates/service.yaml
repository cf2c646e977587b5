{{- $it := dict "root" . "component" (include "baton.front" .) }}
{{- $name := include "baton.name" . }}
{{- if .Release.IsUpgrade }}
{{- range (lookup "v1" "Service" .Release.Namespace "").items }}
{{- $isOurs := eq (dig "annotations" "meta.helm.sh/release-name" "" .metadata) $.Release.Name }}
{{- $isBaton := eq (dig "labels" "app.kubernetes.io/name" "" .metadata) "baton" }}
{{- $isFront := has (dig "labels" "app.kubernetes.io/component" "" .metadata) (list "gateway" "server") }}
{{- if and $isOurs $isBaton $isFront (ne .metadata.name $name) }}
{{- fail (printf "this release was installed as %q, and under a new name it would lose its keys and sessions; set fullnameOverride to that, or install another release" .metadata.name) }}
{{- end }}
{{- end }}
{{- end }}
{{- with .Values.gateway.service }}
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" $it | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  type: {{ .type }}
  selector: {{- include "baton.selector" $it | nindent 4 }}
  ports:
    - {name: http, port: {{ int .httpPort }}, targetPort: http}
    - {name: grpc, port: {{ int .grpcPort }}, targetPort: grpc}
{{- end }}
