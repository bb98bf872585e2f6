"""Checkpoints without weights, for any chat template."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from orchestrator.api.translate import conversation_for
from orchestrator.chat.model import load_model
from orchestrator.config.api import ApiSettings

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def write_template_folder(folder, template, markers=("<|im_start|>", "<|im_end|>")):
    """Its tokenizer has a token for each byte and each marker."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens([*NAMED_TOKENS.values(), *markers])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": "llama", "vocab_size": 512, "max_position_embeddings": 1 << 20}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, **NAMED_TOKENS}))
    return folder


def chat_of(folder, **settings):
    return load_model(ApiSettings(str(folder), **settings)).chat


def prompt_for(chat, messages, **fields):
    return chat.prompt(conversation_for("/v1/chat/completions", {"messages": messages, **fields}), "")


def markers_in(prompt):
    return [token for token in prompt.tokens if token >= 256]


def say(role, content="", **more):
    return {"role": role, "content": content, **more}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(call_id, content):
    return say("tool", content, tool_call_id=call_id)
