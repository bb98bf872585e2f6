{{/* What the server refuses of SGLang's options. files/sglang_options.json is written from its tables. */}}
{{- define "baton.sglangChecks" -}}
{{- $settings := .Values.settings }}
{{- $rules := .Files.Get "files/sglang_options.json" | fromJson }}
{{- $pools := dict }}

{{- if ne ($settings.index_dtype | default "auto") "auto" }}
{{- fail "settings.index_dtype is for the torch engine; set kv_cache_dtype in settings.sglang_options instead" }}
{{- end }}

{{- range $role, $gpus := include "baton.gpus" . | fromJson }}
{{- $options := dict "tp_size" (max 1 $gpus) }}
{{- with $settings.page_tokens }}
{{- $_ := set $options "page_size" . }}
{{- end }}
{{- range list "sglang_options" (print $role "_sglang_options") }}
{{- range $spelling, $value := get $settings . | default dict }}
{{- if not (kindIs "invalid" $value) }}
{{- $name := trimAll "-" $spelling | replace "-" "_" }}
{{- $_ := set $options (get $rules.aliases $name | default $name) $value }}
{{- end }}
{{- end }}
{{- end }}
{{- $_ := set $pools $role $options }}
{{- $its := printf "in the %s pool, SGLang's option" $role }}

{{- range $name, $value := $options }}
{{- if hasKey $rules.batonsOwn $name }}
{{- fail (printf "%s %s is Baton's setting %s; set that" $its $name (get $rules.batonsOwn $name)) }}
{{- end }}
{{- range $reason, $names := $rules.refused }}
{{- if and (regexMatch $names $name) (ne (toJson $value) "false") }}
{{- fail (printf "%s %s is refused, since %s; remove it" $its $name $reason) }}
{{- end }}
{{- end }}
{{- with get (get $rules.refusedValues $name | default dict) (toString $value) }}
{{- fail (printf "%s %s cannot be %s, since %s; remove it" $its $name $value .) }}
{{- end }}
{{- range $reason, $names := $rules.oneOnly }}
{{- if and (regexMatch $names $name) (ne (toJson $value) "1") }}
{{- fail (printf "%s %s must be 1, since %s; remove it" $its $name $reason) }}
{{- end }}
{{- end }}
{{- end }}

{{- if ne (toJson $options.tp_size) (toJson (max 1 $gpus)) }}
{{- fail (printf "%s tp_size is %s, but gpusPerWorker is %d; remove the option, and set gpusPerWorker" $its (toJson $options.tp_size) (int $gpus)) }}
{{- end }}
{{- end }}

{{- if $pools.prefill }}
{{- range $rules.alike }}
{{- $prefill := get $pools.prefill . | default "unset" | toString }}
{{- $decode := get $pools.decode . | default "unset" | toString }}
{{- if ne $prefill $decode }}
{{- fail (printf "SGLang's option %s is %s for prefill and %s for decode, but it shapes the pages; give both pools the same" . $prefill $decode) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
