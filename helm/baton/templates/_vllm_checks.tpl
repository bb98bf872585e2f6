{{/* What the server refuses of vLLM's options. files/vllm_options.json is written from its tables. */}}
{{- define "baton.vllmChecks" -}}
{{- $settings := .Values.settings }}
{{- $rules := .Files.Get "files/vllm_options.json" | fromJson }}
{{- $pools := include "baton.gpus" . | fromJson }}
{{- $handoff := gt (int .Values.prefill.replicas) 0 }}
{{- $drafters := list }}

{{- range $ours, $theirs := $rules.torchOnly }}
{{- if ne (toString (get $settings $ours | default "auto")) "auto" }}
{{- fail (printf "settings.%s is for the torch engine; set %s in settings.vllm_options instead" $ours $theirs) }}
{{- end }}
{{- end }}

{{- range $role, $gpus := $pools }}
{{- $options := dict }}
{{- range list "vllm_options" (print $role "_vllm_options") }}
{{- range $name, $value := get $settings . | default dict }}
{{- if not (kindIs "invalid" $value) }}
{{- $_ := set $options (replace "-" "_" $name) $value }}
{{- end }}
{{- end }}
{{- end }}
{{- $its := printf "in the %s pool, vLLM's option" $role }}

{{- range $name, $value := $options }}
{{- $one := eq (toJson $value) "1" }}
{{- if and $value (hasKey $rules.refused $name) }}
{{- fail (printf "%s %s is refused, since %s; remove it" $its $name (get $rules.refused $name)) }}
{{- else if and $handoff $value (hasKey $rules.notHandedOff $name) }}
{{- fail (printf "%s %s is refused, since %s; remove it, or set prefill.replicas to 0" $its $name (get $rules.notHandedOff $name)) }}
{{- else if and (has $name $rules.oneOnly) (not $one) }}
{{- fail (printf "%s %s must be 1, since a worker is one scheduler on one node; raise gpusPerWorker or replicas" $its $name) }}
{{- else if and $handoff (has $name $rules.otherParallelism) (not $one) }}
{{- fail (printf "%s %s must be 1, since a handoff is between tensor-parallel ranks; remove it, or set prefill.replicas to 0" $its $name) }}
{{- else if and (has $name (append $rules.otherParallelism "tensor_parallel_size")) (not (regexMatch "^[1-9][0-9]*$" (toJson $value))) }}
{{- fail (printf "%s %s is %s; give a whole number from 1" $its $name (toJson $value)) }}
{{- else if and (eq $name "distributed_executor_backend") (not (has $value (list "uni" "mp"))) }}
{{- fail (printf "%s %s is %s; use uni or mp" $its $name (toJson $value)) }}
{{- end }}
{{- end }}

{{- $groups := mul ($options.pipeline_parallel_size | default 1) ($options.prefill_context_parallel_size | default 1) }}
{{- $size := div (max 1 $gpus) $groups }}
{{- if mod (max 1 $gpus) $groups }}
{{- fail (printf "a worker has %d tensor-parallel groups; set gpusPerWorker to a multiple of that" $groups) }}
{{- else if ne (int ($options.tensor_parallel_size | default $size)) (int $size) }}
{{- fail (printf "%s tensor_parallel_size is %v, but gpusPerWorker is %d; remove the option, and set %s.gpusPerWorker" $its $options.tensor_parallel_size (int $gpus) $role) }}
{{- end }}

{{- $given := $options.speculative_config | default dict }}
{{- if kindIs "string" $given }}
{{- $given = fromJson $given }}
{{- end }}
{{- if or (not (kindIs "map" $given)) (hasKey $given "Error") }}
{{- fail (printf "%s speculative_config is %s; give a JSON object" $its (toJson $options.speculative_config)) }}
{{- end }}
{{- $speculation := dict }}
{{- range $name, $value := $given }}
{{- $_ := set $speculation (replace "-" "_" $name) $value }}
{{- end }}
{{- range $shorthand, $name := $rules.speculationShorthands }}
{{- if hasKey $options $shorthand }}
{{- if and (hasKey $speculation $name) (ne (toJson (get $speculation $name)) (toJson (get $options $shorthand))) }}
{{- fail (printf "%s %s contradicts speculative_config; remove one" $its $shorthand) }}
{{- end }}
{{- $_ := set $speculation $name (get $options $shorthand) }}
{{- end }}
{{- end }}
{{- if has $speculation.rejection_sample_method (list "synthetic" "fly") }}
{{- fail (printf "speculative_config's rejection_sample_method %s is refused, since it accepts tokens that the model would not give; remove it" $speculation.rejection_sample_method) }}
{{- else if eq (toString $speculation.method) "extract_hidden_states" }}
{{- fail "speculative_config's method extract_hidden_states is refused, since it needs a KV connector of its own" }}
{{- end }}
{{- $drafter := "none" }}
{{- if and $speculation (not (has $speculation.method $rules.cachelessDrafters)) (not (has $speculation.model $rules.cachelessDrafters)) }}
{{- $drafter = coalesce $speculation.model $speculation.method "the checkpoint's" }}
{{- if and (gt (values $pools | uniq | len) 1) (ne (int ($speculation.draft_tensor_parallel_size | default $size)) (int $size)) }}
{{- fail (printf "draft_tensor_parallel_size is %v in the %s pool, but pools of unequal gpusPerWorker cut a drafter's cache as they cut the model's; remove it" $speculation.draft_tensor_parallel_size $role) }}
{{- end }}
{{- end }}
{{- $drafters = append $drafters $drafter | uniq }}
{{- end }}

{{- if gt (len $drafters) 1 }}
{{- fail (printf "the drafter with a cache is %s for decode and %s for prefill; prefill computes that cache too, so give speculative_config in settings.vllm_options" (first $drafters) (last $drafters)) }}
{{- end }}
{{- end }}
