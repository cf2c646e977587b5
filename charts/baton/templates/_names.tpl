{{/* By default at most 24 characters, which leaves a StatefulSet's name room for a group and a hash. */}}
{{- define "baton.name" -}}
{{- $name := ternary .Release.Name (printf "%s-baton" .Release.Name) (contains "baton" .Release.Name) -}}
{{- if .Values.fullnameOverride -}}
{{- .Values.fullnameOverride -}}
{{- else if regexMatch "^[a-z][-a-z0-9]{0,23}$" $name -}}
{{- $name -}}
{{- else -}}
{{- printf "baton-%s" (sha256sum $name | trunc 10) -}}
{{- end -}}
{{- end }}

{{/* Takes a name from which Kubernetes or KEDA makes a label, and the length at which it no longer can. */}}
{{- define "baton.checkLength" -}}
{{- if gt (len (first .)) (last .) -}}
{{- fail (printf "the name %q may have %d characters; shorten fullnameOverride, or the name of the pool or group" (first .) (last .)) -}}
{{- end -}}
{{- end }}

{{/* The component that clients call. */}}
{{- define "baton.front" -}}
{{ ternary "server" "gateway" (eq .Values.mode "serve") }}
{{- end }}

{{/* Those that the release runs, as a JSON list. */}}
{{- define "baton.components" -}}
{{- $own := ternary (list "server") (list "gateway" "worker") (eq .Values.mode "serve") -}}
{{ ternary (append $own "etcd") $own (empty .Values.etcd.external.endpoints) | toJson }}
{{- end }}

{{/* Names the cluster in etcd and in metrics. */}}
{{- define "baton.cluster" -}}
{{ .Release.Namespace }}.{{ include "baton.name" . }}
{{- end }}

{{/* Takes root, and optionally component and pool. */}}
{{- define "baton.selector" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .component }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- with .pool }}
baton/pool: {{ . | quote }}
{{- end }}
{{- end }}

{{/* Takes the same, and optionally more labels. The user's stay out of selectors, which cannot change. */}}
{{- define "baton.labels" -}}
{{- $given := mergeOverwrite dict (.root.Values.commonLabels | default dict) (.labels | default dict) -}}
{{- range pick $given "app.kubernetes.io/name" "app.kubernetes.io/instance" "app.kubernetes.io/component" "baton/pool" | keys -}}
{{- fail (printf "the chart finds its pods by the label %s, so that cannot be set" .) -}}
{{- end -}}
{{ merge $given (include "baton.selector" . | fromYaml) | toJson }}
{{- end }}

{{/* Takes the same, and a suffix for the name. */}}
{{- define "baton.metadata" -}}
{{- $release := dict "app.kubernetes.io/version" .root.Chart.AppVersion "app.kubernetes.io/managed-by" .root.Release.Service -}}
name: {{ list (include "baton.name" .root) .suffix | compact | join "-" | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{ merge (include "baton.labels" . | fromJson) $release | toJson }}
{{- end }}

{{- define "baton.serviceAccount" -}}
{{- $account := .Values.serviceAccount -}}
{{ $account.name | default (ternary (include "baton.name" .) "default" $account.create) }}
{{- end }}

{{- define "baton.tokenSecret" -}}
{{ .Values.auth.clusterTokenSecret | default (printf "%s-cluster-token" (include "baton.name" .)) }}
{{- end }}

{{/* Empty where clients need no key, or show a certificate in its place. */}}
{{- define "baton.apiKeySecret" -}}
{{- $auth := .Values.auth -}}
{{- if and $auth.anonymous (or $auth.apiKeySecret $auth.apiKeysSecret) -}}
{{- fail "auth.anonymous serves clients that have no key; remove it, or auth.apiKeySecret and auth.apiKeysSecret" -}}
{{- end -}}
{{- $hasCertificates := and .Values.tls.secret .Values.tls.clientCertificates -}}
{{- if or $auth.apiKeySecret $auth.apiKeysSecret (not (or $auth.anonymous $hasCertificates)) -}}
{{ $auth.apiKeySecret | default (printf "%s-api-key" (include "baton.name" .)) }}
{{- end -}}
{{- end }}

{{- define "baton.adminKeySecret" -}}
{{ .Values.auth.adminKeySecret | default (printf "%s-admin-key" (include "baton.name" .)) }}
{{- end }}

{{/* Of the chart's own etcd, so empty with an external one. */}}
{{- define "baton.etcdTlsSecret" -}}
{{- if not .Values.etcd.external.endpoints -}}
{{ .Values.etcd.tlsSecret | default (printf "%s-etcd-tls" (include "baton.name" .)) }}
{{- end -}}
{{- end }}

{{- define "baton.serverName" -}}
{{ .Values.tls.serverName | default (include "baton.name" .) }}
{{- end }}

{{/* Takes root and member, which is a pod's name. */}}
{{- define "baton.etcdHost" -}}
{{ .member }}.{{ include "baton.name" .root }}-etcd.{{ .root.Release.Namespace }}.svc
{{- end }}

{{- define "baton.etcdEndpoints" -}}
{{- $urls := .Values.etcd.external.endpoints -}}
{{- if not $urls -}}
{{- range until (int .Values.etcd.members) -}}
{{- $host := include "baton.etcdHost" (dict "root" $ "member" (printf "%s-etcd-%d" (include "baton.name" $) .)) -}}
{{- $urls = append $urls (printf "https://%s:2379" $host) -}}
{{- end -}}
{{- end -}}
{{- join "," $urls -}}
{{- end }}
