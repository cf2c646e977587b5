apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "baton.metadata" (dict "root" .) | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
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
