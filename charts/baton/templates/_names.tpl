{{/* At most 24 characters, which leaves a StatefulSet's name room for a group and a hash. */}}
{{- define "baton.name" -}}
{{- $name := ternary .Release.Name (printf "%s-baton" .Release.Name) (contains "baton" .Release.Name) -}}
{{- if regexMatch "^[a-z][-a-z0-9]{0,23}$" $name -}}
{{- $name -}}
{{- else -}}
{{- printf "baton-%s" (sha256sum $name | trunc 10) -}}
{{- end -}}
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

{{/* Takes the same, and a suffix for the name. */}}
{{- define "baton.metadata" -}}
name: {{ include "baton.name" .root }}{{ with .suffix }}-{{ . }}{{ end }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "baton.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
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

{{/* The pools and the groups as JSON, each with the defaults filled in. */}}
{{- define "baton.workers" -}}
{{- $given := pick .Values "pools" "groups" -}}
{{- if not (or $given.pools $given.groups) -}}
{{- $given = dict "pools" (dict "default" dict) -}}
{{- end -}}
{{- $all := dict "pools" dict "groups" dict -}}
{{- range $kind, $entries := $given -}}
{{- range $name, $entry := $entries -}}
{{- if and (eq $kind "groups") (hasKey (default dict $given.pools) $name) -}}
{{- fail (printf "%q names both a pool and a group; rename one" $name) -}}
{{- end -}}
{{- $settings := mergeOverwrite (deepCopy $.Values.worker) (deepCopy $entry) -}}
{{- /* A volume has one source, so two must not be merged. */ -}}
{{- $_ := set $settings "cacheVolume" (dig "cacheVolume" $.Values.worker.cacheVolume $entry) -}}
{{- $_ := set (get $all $kind) $name $settings -}}
{{- end -}}
{{- end -}}
{{- toJson $all -}}
{{- end }}
