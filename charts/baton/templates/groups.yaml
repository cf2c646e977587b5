{{- /*
A rolling update would wait for ever: its first new rank is not ready until all ranks match. So a
StatefulSet's name has a hash of its pods, and a change makes a new one in place of the old. The
group's name in etcd is the same, so that old and new ranks never meet.
*/}}
{{- range $name, $settings := (include "baton.workers" . | fromJson).groups }}
{{- if eq $.Values.mode "serve" }}
{{- fail (printf "the group %q needs mode: cluster" $name) }}
{{- end }}
{{- $it := dict "root" $ "component" "worker" "pool" $name "suffix" (printf "worker-%s" $name) }}
{{- $env := dict
  "BATON_DATA_PARALLEL_SIZE" (int $settings.ranks)
  "BATON_ENABLE_EXPERT_PARALLEL" (toString $settings.expertParallel) }}
{{- $pod := dict "root" $ "component" "worker" "pool" $name "settings" $settings "env" $env "isRank" true }}
{{- $hash := print (include "baton.workerPod" $pod) (include "baton.podMetadata" $pod) | sha256sum | trunc 6 }}
{{- range until (int $settings.replicas) }}
{{- $group := printf "%s-%d-%s" $name . $hash }}
{{- include "baton.checkLength" (list (printf "%s-%s" (include "baton.name" $) $group) 52) }}
{{- $_ := set $env "BATON_DATA_PARALLEL_GROUP" $group }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "baton.metadata" (merge (dict "suffix" $group) $it) | nindent 2 }}
spec:
  serviceName: {{ include "baton.name" $ }}-worker
  replicas: {{ int $settings.ranks }}
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels:
      {{- include "baton.selector" $it | nindent 6 }}
      baton/group: {{ $group }}
  template:
    metadata: {{- include "baton.podMetadata" (set $pod "labels" (dict "baton/group" $group)) | nindent 6 }}
    spec:
      {{- include "baton.workerPod" $pod | nindent 6 }}
{{- end }}
---
{{ include "baton.disruptionBudget" $it }}
{{- end }}
