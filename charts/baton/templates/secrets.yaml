{{- /* The Secrets that the values do not name. Each is made at random once, and kept over upgrades. */}}
{{- $name := include "baton.name" . }}
{{- $auth := .Values.auth }}
{{- $fields := dict }}
{{- if not $auth.clusterTokenSecret }}{{ $_ := set $fields "cluster-token" "token" }}{{ end }}
{{- if not $auth.adminKeySecret }}{{ $_ := set $fields "admin-key" "key" }}{{ end }}
{{- if ne (include "baton.apiKeySecret" .) $auth.apiKeySecret }}{{ $_ := set $fields "api-key" "key" }}{{ end }}
{{- range $suffix, $field := $fields }}
{{- $existing := lookup "v1" "Secret" $.Release.Namespace (printf "%s-%s" $name $suffix) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "baton.metadata" (dict "root" $ "suffix" $suffix) | nindent 2 }}
data:
  {{ $field }}: {{ dig "data" $field (randAlphaNum 48 | b64enc) $existing | quote }}
{{- end }}
{{- if not (or .Values.etcd.external.endpoints .Values.etcd.tlsSecret) }}
{{- $data := (lookup "v1" "Secret" .Release.Namespace (include "baton.etcdTlsSecret" .)).data }}
{{- if not $data }}
{{- $hosts := list (printf "%s-etcd" $name) }}
{{- range until (int .Values.etcd.members) }}
{{- $hosts = append $hosts (include "baton.etcdHost" (dict "root" $ "member" (printf "%s-etcd-%d" $name .))) }}
{{- end }}
{{- /* Nothing would renew them, so they last a century. The authority's key is not kept. */}}
{{- $days := 36500 }}
{{- $authority := genCA (printf "%s-etcd-authority" $name) $days }}
{{- $certificate := genSignedCert (first $hosts) nil $hosts $days $authority }}
{{- $data = dict "ca.crt" (b64enc $authority.Cert) "tls.crt" (b64enc $certificate.Cert) "tls.key" (b64enc $certificate.Key) }}
{{- end }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "baton.metadata" (dict "root" . "suffix" "etcd-tls") | nindent 2 }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
{{- end }}
