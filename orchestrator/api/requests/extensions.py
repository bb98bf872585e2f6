"""The fields of vLLM and SGLang that would change the answer, and that Baton cannot honour.

Those that only steer those servers, add to a reply, or modify a field that is refused here are left out.
"""

from typing import Annotated

from orchestrator.api.requests.validation import Object, unsupported

_NO_GRAMMAR = "is not supported. Use `structured_outputs` or `tools`"


class UnsupportedExtensions(Object):
    # Grammars.
    structural_tag: Annotated[None, unsupported("", _NO_GRAMMAR)] = None
    guided_json: Annotated[None, unsupported(problem=_NO_GRAMMAR)] = None
    guided_regex: Annotated[None, unsupported(problem=_NO_GRAMMAR)] = None
    guided_choice: Annotated[None, unsupported(problem=_NO_GRAMMAR)] = None
    guided_grammar: Annotated[None, unsupported(problem=_NO_GRAMMAR)] = None

    # Sampling.
    use_beam_search: Annotated[None, unsupported(False)] = None
    allowed_token_ids: Annotated[None, unsupported()] = None
    bad_words: Annotated[None, unsupported([])] = None
    logits_processors: Annotated[None, unsupported([])] = None
    custom_logit_processor: Annotated[None, unsupported("")] = None
    custom_params: Annotated[None, unsupported({})] = None
    vllm_xargs: Annotated[None, unsupported({})] = None
    watermarking: Annotated[None, unsupported(False)] = None
    watermark: Annotated[None, unsupported({"enabled": False})] = None
    lora_path: Annotated[None, unsupported("")] = None

    # When to stop.
    stop_regex: Annotated[None, unsupported([])] = None
    repetition_detection: Annotated[None, unsupported({})] = None

    # The prompt.
    input_ids: Annotated[None, unsupported()] = None
    session_params: Annotated[None, unsupported({})] = None
    previous_input_messages: Annotated[None, unsupported([])] = None
    task: Annotated[None, unsupported("")] = None

    # The answer's text and logprobs.
    skip_special_tokens: Annotated[None, unsupported(True)] = None
    separate_reasoning: Annotated[None, unsupported(True)] = None
    include_reasoning: Annotated[None, unsupported(True)] = None
    logprob_token_ids: Annotated[None, unsupported([])] = None
    return_tokens_as_token_ids: Annotated[None, unsupported(False)] = None
