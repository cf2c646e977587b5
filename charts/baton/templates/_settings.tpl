{{/*
The pools and the groups as JSON, each with the defaults filled in. Each also gets `names`, which are
what requests call its language model, and `adapterNames`.
*/}}
{{- define "baton.workers" -}}
{{- if not (hasKey .Values "mode") -}}
{{- fail "--reuse-values leaves out this chart's new defaults; use --reset-then-reuse-values" -}}
{{- end -}}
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
{{- if and (eq $kind "groups") (dig "autoscaling" "enabled" false $entry) -}}
{{- fail (printf "the group %q cannot have autoscaling, since its ranks come and go together; set its replicas" $name) -}}
{{- end -}}
{{- $settings := mergeOverwrite (deepCopy $.Values.worker) (deepCopy $entry) -}}
{{- /* Each of these is one choice, so two must not be merged. */ -}}
{{- range $key, $value := pick $entry "cacheVolume" "image" -}}
{{- $_ := set $settings $key $value -}}
{{- end -}}
{{- if eq $.Values.mode "serve" -}}
{{- $gateway := $.Values.gateway -}}
{{- range list "args" "envFrom" -}}
{{- $_ := set $settings . (concat (get $gateway .) (get $settings .) | default list) -}}
{{- end -}}
{{- $_ := set $settings "env" (mergeOverwrite (deepCopy $gateway.env) $settings.env) -}}
{{- $_ := set $settings "drainSeconds" $gateway.drainSeconds -}}
{{- end -}}
{{- $names := $settings.servedModelName | default $settings.model -}}
{{- if kindIs "string" $names }}{{ $names = list $names }}{{ end -}}
{{- $_ := set $settings "names" (include "baton.flag" (list $settings "served-model-name") | fromJsonArray | default $names) -}}
{{- $lora := $settings.lora | default dict -}}
{{- $_ := set $settings "adapterNames" list -}}
{{- if and $lora.enabled $lora.modules $settings.model -}}
{{- $_ := set $settings "adapterNames" (keys $lora.modules | sortAlpha) -}}
{{- end -}}
{{- if not $settings.model -}}
{{- if $settings.autoscaling.enabled -}}
{{- fail (printf "%q has no model, and autoscaling follows a language model's load; set its replicas" $name) -}}
{{- end -}}
{{- $_ := set $settings "names" list -}}
{{- end -}}
{{- $_ := set (get $all $kind) $name $settings -}}
{{- end -}}
{{- end -}}
{{- toJson $all -}}
{{- end }}

{{/* Takes settings and a flag's name. Gives, as a JSON list, its values in `args`, or else in `env`. */}}
{{- define "baton.flag" -}}
{{- $settings := first . -}}
{{- $wanted := printf "--%s" (last .) -}}
{{- $values := list -}}
{{- $flag := "" -}}
{{- range $settings.args -}}
{{- if hasPrefix "-" . -}}
{{- $parts := splitn "=" 2 . -}}
{{- $flag = ternary "--tensor-parallel-size" (replace "_" "-" $parts._0) (eq $parts._0 "-tp") -}}
{{- if and (eq $flag $wanted) $parts._1 }}{{ $values = append $values $parts._1 }}{{ end -}}
{{- else if eq $flag $wanted -}}
{{- $values = append $values . -}}
{{- end -}}
{{- end -}}
{{- $variable := printf "BATON_%s" (last . | replace "-" "_" | upper) -}}
{{- $values | default (list (get $settings.env $variable) | compact) | toJson -}}
{{- end }}

{{/* Takes a flag and a list of values. Gives arguments as a JSON list, in which Kubernetes expands no $(NAME). */}}
{{- define "baton.repeatFlag" -}}
{{- $args := list -}}
{{- range $value := last . -}}
{{- $args = append $args (printf "%s=%s" (first $) (replace "$" "$$" $value)) -}}
{{- end -}}
{{- toJson $args -}}
{{- end }}
