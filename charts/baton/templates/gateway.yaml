{{- $settings := .Values.gateway }}
{{- $it := dict "root" . "component" "gateway" "suffix" "gateway" "settings" $settings "spread" true }}
{{- $secrets := set (include "baton.secretFolders" . | fromYaml) "keys" .Values.auth.apiKeysSecret }}
{{- $env := dict "BATON_MAX_CONNECTION_AGE" (printf "%ds" (int $settings.connectionAgeSeconds)) }}
{{- if .Values.auth.apiKeysSecret }}
{{- $_ := set $env "BATON_API_KEYS_FILE" "/etc/baton/keys/keys.json" }}
{{- end }}
{{- if and .Values.tls.secret (not .Values.tls.clientCertificates) }}
{{- $_ := set $env "BATON_NO_TLS_CLIENT_AUTH" "true" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" $it | nindent 2 }}
spec:
  {{- if not $settings.autoscaling.enabled }}
  replicas: {{ int $settings.replicas }}
  {{- end }}
  {{- /* A gateway is ready only once a worker is. */}}
  progressDeadlineSeconds: {{ int .Values.worker.startSeconds }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "baton.selector" $it | nindent 6 }}
  template:
    metadata:
      labels: {{- include "baton.selector" $it | nindent 8 }}
      annotations: {{ toJson $settings.podAnnotations }}
    spec:
      {{- include "baton.pod" $it | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $settings.preStopSeconds $settings.drainSeconds 10 }}
      containers:
        - name: gateway
          args: {{ prepend $settings.args "gateway" | toJson }}
          {{- include "baton.server" (dict "root" . "settings" $settings "env" $env "httpPort" 8000 "grpcPort" 8001) | nindent 10 }}
            {{- include "baton.secretEnv" (list "BATON_ADMIN_KEY" (include "baton.adminKeySecret" .) "key") | nindent 12 }}
            {{- with include "baton.apiKeySecret" . }}
            {{- include "baton.secretEnv" (list "BATON_API_KEY" . "key") | nindent 12 }}
            {{- end }}
          {{- with $settings.preStopSeconds }}
          lifecycle:
            preStop: {sleep: {seconds: {{ int . }}}}
          {{- end }}
          resources: {{ toJson $settings.resources }}
          volumeMounts: {{- include "baton.secretMounts" $secrets | default " []" | indent 12 }}
      volumes: {{- include "baton.secretVolumes" $secrets | default " []" | indent 8 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (omit $it "suffix") | nindent 2 }}
  annotations: {{ toJson $settings.service.annotations }}
spec:
  type: {{ $settings.service.type }}
  selector: {{- include "baton.selector" $it | nindent 4 }}
  ports:
    - {name: http, port: {{ int $settings.service.httpPort }}, targetPort: http}
    - {name: grpc, port: {{ int $settings.service.grpcPort }}, targetPort: grpc}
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
