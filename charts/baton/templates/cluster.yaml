{{- if .Values.serviceAccount.create }}
{{- $metadata := include "baton.metadata" (dict "root" .) | fromYaml }}
{{- $_ := set $metadata "name" (include "baton.serviceAccount" .) }}
apiVersion: v1
kind: ServiceAccount
metadata: {{ set $metadata "annotations" .Values.serviceAccount.annotations | toJson }}
automountServiceAccountToken: false
{{- end }}
{{- if eq .Values.mode "cluster" }}
---
{{- /* For scrapers and StatefulSets. Gateways find workers through etcd. */}}
{{- $workers := dict "root" . "component" "worker" "suffix" "worker" }}
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" $workers | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "baton.selector" $workers | nindent 4 }}
  ports:
    - {name: http, port: 8100}
    - {name: grpc, port: 8101}
{{- end }}
