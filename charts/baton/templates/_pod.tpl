{{/* What every pod's spec has. Takes root and settings; with spread, also what baton.selector takes. */}}
{{- define "baton.pod" -}}
serviceAccountName: {{ include "baton.name" .root }}
automountServiceAccountToken: false
{{- /* Or a Service called baton would set BATON_PORT. */}}
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $key := list "runtimeClassName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $.settings $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- if .spread }}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "baton.selector" . | nindent 8 }}
{{- end }}
{{- end }}

{{- define "baton.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes root and settings. */}}
{{- define "baton.image" -}}
{{- $image := .root.Values.image -}}
{{- $tag := $image.tag | default .root.Chart.AppVersion -}}
{{- if .settings.gpu }}{{ $tag = $image.cudaTag | default (printf "%s-cuda" $tag) }}{{ end -}}
image: {{ printf "%s:%s" $image.repository $tag | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{ include "baton.containerSecurity" . }}
{{- end }}

{{/* Takes a variable's name, a Secret's name and its key. */}}
{{- define "baton.secretEnv" -}}
- name: {{ index . 0 }}
  valueFrom: {secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}}
{{- end }}

{{/*
The container of a gateway or a worker, up to and including its variables. Takes root, settings,
the two ports, and env, a dict. Settings travel as variables, so that a flag in `args` overrides them.
*/}}
{{- define "baton.server" -}}
{{- $values := .root.Values -}}
{{- $scheme := ternary "HTTPS" "HTTP" (not (empty $values.tls.secret)) -}}
{{- $env := dict
  "BATON_HOST" $values.listenAddress
  "BATON_PORT" .httpPort
  "BATON_GRPC_PORT" .grpcPort
  "BATON_CLUSTER" (include "baton.cluster" .root)
  "BATON_ETCD_ENDPOINTS" (include "baton.etcdEndpoints" .root)
  "BATON_DRAIN_TIMEOUT" (printf "%ds" (int .settings.drainSeconds))
  "BATON_LOG_LEVEL" $values.log.level
  "BATON_LOG_FORMAT" $values.log.format -}}
{{- if $values.tls.secret -}}
{{- $env = merge $env (include "baton.tlsEnv" .root | fromYaml) -}}
{{- end -}}
{{- $folders := include "baton.secretFolders" .root | fromYaml -}}
{{- if not $values.etcd.external.endpoints -}}
{{- $_ := set $env "BATON_ETCD_SERVER_NAME" (printf "%s-etcd" (include "baton.name" .root)) -}}
{{- end -}}
{{- if get $folders "etcd-ca" -}}
{{- $_ := set $env "BATON_ETCD_CA" "/etc/baton/etcd-ca/ca.crt" -}}
{{- end -}}
{{- if get $folders "etcd-client" -}}
{{- $_ := set $env "BATON_ETCD_CERT" "/etc/baton/etcd-client/tls.crt" -}}
{{- $_ := set $env "BATON_ETCD_KEY" "/etc/baton/etcd-client/tls.key" -}}
{{- end -}}
{{- with $values.tracing -}}
{{- if .endpoint -}}
{{- $env = merge $env (dict
  "OTEL_EXPORTER_OTLP_ENDPOINT" .endpoint
  "OTEL_EXPORTER_OTLP_PROTOCOL" .protocol
  "OTEL_TRACES_SAMPLER" "parentbased_traceidratio"
  "OTEL_TRACES_SAMPLER_ARG" (toString .sampleRatio)
  "OTEL_RESOURCE_ATTRIBUTES" (printf "k8s.namespace.name=%s,k8s.pod.name=$(POD_NAME)" $.root.Release.Namespace)) -}}
{{- end -}}
{{- end -}}
{{ include "baton.image" . }}
ports:
  - {name: http, containerPort: {{ .httpPort }}}
  - {name: grpc, containerPort: {{ .grpcPort }}}
{{- /* /health answers from the start, so no probe limits how long a download may take. */}}
startupProbe:
  httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /health, port: http, scheme: {{ $scheme }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 3
readinessProbe:
  httpGet: {path: /ready, port: http, scheme: {{ $scheme }}}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 2
terminationMessagePolicy: FallbackToLogsOnError
{{- with .settings.envFrom }}
envFrom: {{ toJson . }}
{{- end }}
env:
  - name: POD_NAME
    valueFrom: {fieldRef: {fieldPath: metadata.name}}
  - name: POD_IP
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- range $name, $value := mergeOverwrite $env .env .settings.env }}
  - {name: {{ $name | quote }}, value: {{ $value | toString | quote }}}
  {{- end }}
  {{- $token := include "baton.tokenSecret" .root }}
  {{- include "baton.secretEnv" (list "BATON_CLUSTER_TOKEN" $token "token") | nindent 2 }}
  - name: BATON_OTHER_CLUSTER_TOKEN
    valueFrom: {secretKeyRef: {name: {{ $token | quote }}, key: other-token, optional: true}}
  {{- with $values.etcd.external.userSecret }}
  {{- include "baton.secretEnv" (list "BATON_ETCD_USER" . "username") | nindent 2 }}
  {{- include "baton.secretEnv" (list "BATON_ETCD_PASSWORD" . "password") | nindent 2 }}
  {{- end }}
  {{- with $values.tracing.headersSecret }}
  {{- include "baton.secretEnv" (list "OTEL_EXPORTER_OTLP_HEADERS" . "headers") | nindent 2 }}
  {{- end }}
{{- end }}

{{- define "baton.tlsEnv" -}}
BATON_TLS_CERT: /etc/baton/tls/tls.crt
BATON_TLS_KEY: /etc/baton/tls/tls.key
BATON_TLS_CA: /etc/baton/tls/ca.crt
BATON_TLS_SERVER_NAME: {{ include "baton.serverName" . | quote }}
{{- end }}

{{/* The Secrets that gateways and workers read as files, by their folders under /etc/baton. */}}
{{- define "baton.secretFolders" -}}
tls: {{ .Values.tls.secret | quote }}
etcd-ca: {{ include "baton.etcdTlsSecret" . | default .Values.etcd.external.caSecret | quote }}
etcd-client: {{ include "baton.etcdTlsSecret" . | default .Values.etcd.external.clientSecret | quote }}
{{- end }}

{{/* These two take such a dict. Whole folders are mounted, since only those follow their Secrets. */}}
{{- define "baton.secretMounts" -}}
{{- range $folder, $secret := . }}
{{- if $secret }}
- {name: {{ $folder }}, mountPath: /etc/baton/{{ $folder }}, readOnly: true}
{{- end }}
{{- end }}
{{- end }}

{{- define "baton.secretVolumes" -}}
{{- range $folder, $secret := . }}
{{- if $secret }}
- {name: {{ $folder }}, secret: {secretName: {{ $secret | quote }}, defaultMode: 0440}}
{{- end }}
{{- end }}
{{- end }}

{{/* Takes what baton.metadata takes. */}}
{{- define "baton.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "baton.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  {{- /* A pod that serves nothing, such as a rank of a broken group, must not block a node's drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
{{- end }}
