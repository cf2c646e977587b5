{{/*
A Deployment, up to its selector. Takes settings, and what baton.metadata takes.

An autoscaled one leaves out `replicas`, so that an upgrade does not undo the scaling. But to drop a
field that Helm has set resets it to 1, so a Deployment that had a fixed size repeats its present
one. Under server-side apply that ends when the autoscaler takes the field over.
*/}}
{{- define "baton.deployment" -}}
{{- $metadata := include "baton.metadata" . | fromYaml -}}
{{- $replicas := .settings.replicas -}}
{{- $setsReplicas := not .settings.autoscaling.enabled -}}
{{- with and (not $setsReplicas) (lookup "apps/v1" "Deployment" $metadata.namespace $metadata.name) -}}
{{- $replicas = .spec.replicas -}}
{{- $setsReplicas = hasKey (.metadata.annotations | default dict) "baton/sets-replicas" -}}
{{- range .metadata.managedFields -}}
{{- if eq .operation "Apply" }}{{ $setsReplicas = false }}{{ end -}}
{{- end -}}
{{- range .metadata.managedFields -}}
{{- if and (not .subresource) (hasKey (dig "fieldsV1" "f:spec" dict .) "f:replicas") }}{{ $setsReplicas = true }}{{ end -}}
{{- end -}}
{{- end -}}
{{- if $setsReplicas }}{{ $_ := set $metadata "annotations" (dict "baton/sets-replicas" "true") }}{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{ toJson $metadata }}
spec:
  {{- if $setsReplicas }}
  replicas: {{ int $replicas }}
  {{- end }}
  selector:
    matchLabels: {{- include "baton.selector" . | nindent 6 }}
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
