{{/* The metadata of a pod's template. Takes settings, and what baton.labels takes. */}}
{{- define "baton.podMetadata" -}}
{{- $labels := merge dict (.labels | default dict) .settings.podLabels -}}
labels: {{ include "baton.labels" (set (omit . "labels") "labels" $labels) }}
annotations: {{ toJson .settings.podAnnotations }}
{{- end }}

{{/* What every pod's spec has. Takes settings, and what baton.selector takes. */}}
{{- define "baton.pod" -}}
serviceAccountName: {{ include "baton.serviceAccount" .root | quote }}
automountServiceAccountToken: false
{{- /* Or a Service called baton would set BATON_PORT. */}}
enableServiceLinks: false
securityContext: {{ include "baton.securityContext" (list . "podSecurityContext") }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{- range $key := list "runtimeClassName" "schedulerName" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $.settings $key }}
{{ $key }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- with .settings.topologySpreadConstraints }}
{{- $ownPods := dict "labelSelector" (dict "matchLabels" (include "baton.selector" $ | fromYaml)) }}
topologySpreadConstraints:
  {{- range . }}
  - {{ ternary . (merge dict . $ownPods) (hasKey . "labelSelector") | toJson }}
  {{- end }}
{{- end }}
{{- with .settings.initContainers }}
{{- $security := include "baton.securityContext" (list $ "securityContext") }}
initContainers:
  {{- range . }}
  - {{ mergeOverwrite (dict "securityContext" (fromJson $security)) . | toJson }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Takes a dict of root and settings, and the key under which both have a context. */}}
{{- define "baton.securityContext" -}}
{{- $it := first . -}}
{{- $forAll := get $it.root.Values (last .) | default dict -}}
{{ mergeOverwrite (deepCopy $forAll) (get $it.settings (last .) | default dict) | toJson }}
{{- end }}

{{/* Takes root and settings. */}}
{{- define "baton.image" -}}
{{- $image := .root.Values.image -}}
{{- $own := .settings.image | default dict -}}
{{- $repository := $own.repository | default $image.repository -}}
{{- $version := coalesce $image.digest $image.tag .root.Chart.AppVersion -}}
{{- if .settings.gpu -}}
{{- /* A digest names one image, and takes no suffix. */ -}}
{{- $isPinned := or (contains ":" $version) (contains "@" $repository) -}}
{{- $version = coalesce $image.cudaDigest $image.cudaTag (ternary $version (printf "%s-cuda" $version) $isPinned) -}}
{{- end -}}
{{- $version = coalesce $own.digest $own.tag $version -}}
image: {{ print $repository (ternary "@" ":" (regexMatch "^sha[0-9]+:" $version)) $version | quote }}
imagePullPolicy: {{ $own.pullPolicy | default $image.pullPolicy }}
securityContext: {{ include "baton.securityContext" (list . "securityContext") }}
{{- end }}

{{/* Takes a variable's name, a Secret's name and its key. */}}
{{- define "baton.secretEnv" -}}
- name: {{ index . 0 }}
  valueFrom: {secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}}
{{- end }}

{{/*
The container of a gateway or a worker, up to and including its variables. Takes root, settings,
isFront if clients call it, and env, a dict. Settings travel as variables, so that a flag in `args` overrides them.
*/}}
{{- define "baton.server" -}}
{{- $values := .root.Values -}}
{{- $scheme := ternary "HTTPS" "HTTP" (not (empty $values.tls.secret)) -}}
{{- $httpPort := ternary 8000 8100 .isFront -}}
{{- $grpcPort := ternary 8001 8101 .isFront -}}
{{- $env := dict
  "BATON_HOST" $values.listenAddress
  "BATON_PORT" $httpPort
  "BATON_GRPC_PORT" $grpcPort
  "BATON_CLUSTER" (include "baton.cluster" .root)
  "BATON_ETCD_ENDPOINTS" (include "baton.etcdEndpoints" .root)
  "BATON_DRAIN_TIMEOUT" (printf "%ds" (int .settings.drainSeconds))
  "BATON_LOG_LEVEL" $values.log.level
  "BATON_LOG_FORMAT" $values.log.format -}}
{{- if $values.tls.secret -}}
{{- $env = merge $env (include "baton.tlsEnv" .root | fromYaml) -}}
{{- end -}}
{{- $folders := include "baton.secretFolders" . | fromYaml -}}
{{- if .isFront -}}
{{- $_ := set $env "BATON_MAX_CONNECTION_AGE" (printf "%ds" (int $values.gateway.connectionAgeSeconds)) -}}
{{- if $folders.keys -}}
{{- $_ := set $env "BATON_API_KEYS_FILE" "/etc/baton/keys/keys.json" -}}
{{- end -}}
{{- if and $values.tls.secret (not $values.tls.clientCertificates) -}}
{{- $_ := set $env "BATON_NO_TLS_CLIENT_AUTH" "true" -}}
{{- end -}}
{{- end -}}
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
  - {name: http, containerPort: {{ $httpPort }}}
  - {name: grpc, containerPort: {{ $grpcPort }}}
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
{{- if and .isFront $values.gateway.preStopSeconds }}
lifecycle:
  preStop: {sleep: {seconds: {{ int $values.gateway.preStopSeconds }}}}
{{- end }}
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
  {{- if .isFront }}
  {{- include "baton.secretEnv" (list "BATON_ADMIN_KEY" (include "baton.adminKeySecret" .root) "key") | nindent 2 }}
  {{- with include "baton.apiKeySecret" .root }}
  {{- include "baton.secretEnv" (list "BATON_API_KEY" . "key") | nindent 2 }}
  {{- end }}
  {{- end }}
{{- end }}

{{- define "baton.tlsEnv" -}}
BATON_TLS_CERT: /etc/baton/tls/tls.crt
BATON_TLS_KEY: /etc/baton/tls/tls.key
BATON_TLS_CA: /etc/baton/tls/ca.crt
BATON_TLS_SERVER_NAME: {{ include "baton.serverName" . | quote }}
{{- end }}

{{/* The Secrets that are read as files, by their folders under /etc/baton. Takes root and isFront. */}}
{{- define "baton.secretFolders" -}}
{{- $values := .root.Values -}}
tls: {{ $values.tls.secret | quote }}
etcd-ca: {{ include "baton.etcdTlsSecret" .root | default $values.etcd.external.caSecret | quote }}
etcd-client: {{ include "baton.etcdTlsSecret" .root | default $values.etcd.external.clientSecret | quote }}
keys: {{ ternary $values.auth.apiKeysSecret "" .isFront | quote }}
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
