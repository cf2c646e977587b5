{{/* A pool's autoscaler. Takes settings, and what baton.metadata takes. */}}
{{- define "baton.autoscaler" -}}
{{- $scaling := deepCopy .settings.autoscaling -}}
{{- if eq (toString $scaling.runningRequests) "auto" -}}
{{- $slots := include "baton.flag" (list .settings "max-num-seqs") | fromJsonArray | last | int | default (ternary 256 32 .settings.gpu) -}}
{{- $_ := set $scaling "runningRequests" (mulf $slots 0.75) -}}
{{- end -}}
{{- if not (or $scaling.runningRequests $scaling.kvCacheUsage $scaling.queuedTokens $scaling.rejectionsPerSecond) -}}
{{- fail (printf "the pool %q has nothing to scale on; set runningRequests, kvCacheUsage, queuedTokens or rejectionsPerSecond" .pool) -}}
{{- end -}}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) -}}
{{- fail (printf "the pool %q has more minReplicas than maxReplicas" .pool) -}}
{{- end -}}
{{- if and (not $scaling.minReplicas) (or (ne $scaling.scaler "keda") (eq .component "server")) -}}
{{- fail (printf "the pool %q can return from zero workers only with scaler: keda, and with the gateways of mode: cluster" .pool) -}}
{{- end -}}
{{- $metadata := include "baton.metadata" . | fromYaml -}}
{{ include (printf "baton.%s" $scaling.scaler) (merge (dict "scaling" $scaling "metadata" $metadata) .) }}
{{- end }}

{{- define "baton.scalingBehavior" -}}
scaleDown:
  stabilizationWindowSeconds: {{ int .scaleDownSeconds }}
  policies: [{type: Pods, value: 1, periodSeconds: 120}]
scaleUp:
  {{- /* The load stays high while new workers start, which is no reason to ask for still more. */}}
  policies:
    - {type: Pods, value: 2, periodSeconds: 120}
    - {type: Percent, value: 50, periodSeconds: 120}
{{- end }}

{{- define "baton.hpa" -}}
{{- $scaling := .scaling -}}
{{- /* Helm makes a ScaledObject before it deletes the HPA that this replaces, which KEDA would refuse. */ -}}
{{- $_ := set .metadata "annotations" (dict "validations.keda.sh/hpa-ownership" "false") -}}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{ toJson .metadata }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ .metadata.name }}}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  behavior: {{- include "baton.scalingBehavior" $scaling | nindent 4 }}
  metrics:
    {{- range $metric, $target := dict
      "vllm:num_requests_running" $scaling.runningRequests
      "vllm:kv_cache_usage_perc" $scaling.kvCacheUsage
      "baton_queued_tokens" $scaling.queuedTokens }}
    {{- if $target }}
    - type: Pods
      pods:
        metric: {name: {{ quote $metric }}}
        target: {type: AverageValue, averageValue: {{ mulf $target 1000 | ceil | int }}m}
    {{- end }}
    {{- end }}
    {{- with $scaling.rejectionsPerSecond }}
    - type: External
      external:
        metric:
          name: baton_rejections_per_second
          selector: {matchLabels: {service: {{ include "baton.name" $.root | quote }}}}
        target: {type: AverageValue, averageValue: {{ mulf . 1000 | ceil | int }}m}
    {{- end }}
{{- end }}

{{- define "baton.keda" -}}
{{- $scaling := .scaling -}}
{{- $keda := .root.Values.keda -}}
{{- if not $keda.prometheusUrl -}}
{{- fail (printf "the pool %q scales by KEDA, which needs keda.prometheusUrl" .pool) -}}
{{- end -}}
{{- include "baton.checkLength" (list .metadata.name 54) -}}
{{- $cluster := printf "baton_cluster=%q" (include "baton.cluster" .root) -}}
{{- /*
With no worker, a query has to give 0. If the gateways are not scraped either, it has to give nothing,
which KEDA takes for a failure and not for an idle pool.
*/ -}}
{{- $zero := printf "0 * group(baton_workers{%s})" $cluster -}}
{{- $queries := include "baton.scalingQueries" . | fromYaml -}}
{{- $targets := pick $scaling "runningRequests" "kvCacheUsage" "queuedTokens" "rejectionsPerSecond" -}}
{{- if not $scaling.minReplicas }}{{ $_ := set $targets "inUse" 1 }}{{ end -}}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{ toJson .metadata }}
spec:
  scaleTargetRef: {name: {{ .metadata.name }}}
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  {{- if not $scaling.minReplicas }}
  pollingInterval: {{ int $keda.pollingSeconds }}
  cooldownPeriod: {{ int $scaling.scaleDownSeconds }}
  initialCooldownPeriod: {{ int $scaling.scaleDownSeconds }}
  fallback: {failureThreshold: 3, replicas: 1, behavior: currentReplicasIfHigher}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- include "baton.scalingBehavior" $scaling | nindent 8 }}
  triggers:
    {{- range $name, $target := $targets }}
    {{- if $target }}
    {{- $metadata := dict
      "serverAddress" $keda.prometheusUrl
      "query" (printf "%s or %s" (get $queries $name) $zero)
      "threshold" (toString $target)
      "ignoreNullValues" "false" }}
    - type: prometheus
      name: {{ kebabcase $name }}
      metricType: AverageValue
      metadata: {{ merge $metadata $keda.triggerMetadata | toJson }}
      {{- with $keda.authenticationRef }}
      authenticationRef: {{ toJson . }}
      {{- end }}
    {{- end }}
    {{- end }}
{{- end }}

{{/* Each query gives the total of a pool, which KEDA divides by the target of that name. */}}
{{- define "baton.scalingQueries" -}}
{{- $cluster := printf "baton_cluster=%q" (include "baton.cluster" .root) -}}
{{- $pool := printf "%s, pool=%q" $cluster .pool -}}
{{- $patterns := list -}}
{{- range concat .settings.names .settings.adapterNames }}{{ $patterns = append $patterns (regexQuoteMeta .) }}{{ end -}}
{{- $model := printf "%s, model_name=~%q" $cluster (join "|" $patterns) -}}
{{- $held := printf "baton_requests_awaiting_worker{%s}" $model -}}
{{- $requests := printf `{__name__=~"vllm:num_requests_(running|waiting)", %s}` $pool -}}
{{- if ne .settings.role "prefill" }}{{ $requests = printf "%s or %s" $requests $held }}{{ end -}}
{{- $mean := "avg_over_time(sum(%s)[1m:1s])" -}}
runningRequests: {{ printf $mean $requests | toJson }}
kvCacheUsage: {{ printf $mean (printf "vllm:kv_cache_usage_perc{%s}" $pool) | toJson }}
queuedTokens: {{ printf $mean (printf "baton_queued_tokens{%s}" $pool) | toJson }}
rejectionsPerSecond: {{ printf "sum(rate(baton_rejections_total{%s}[1m]))" $model | toJson }}
{{- /* A short request is in no gauge at a scrape, and the first with each outcome starts a new counter. */}}
{{- $ended := printf "changes(baton_requests_total{%s}[2m]) > 0 or (baton_requests_total{%[1]s} unless baton_requests_total{%[1]s} offset 2m)" $model }}
inUse: {{ printf "group(%s > 0 or baton_requests_in_flight{%s} > 0 or %s)" $held $model $ended | toJson }}
{{- end }}
