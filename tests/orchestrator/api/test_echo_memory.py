"""The reply to a long scored prompt takes no more memory than its request is charged."""

import tracemalloc
from array import array

import orjson

from orchestrator.api.completion.completion import prepare_completion
from orchestrator.api.replies.completions import CompletionsReply
from orchestrator.api.requests.completions import CompletionsBody
from orchestrator.chat.model import load_model
from orchestrator.config.api import ApiSettings
from tests.support.tiny_llama import write_tiny_llama
from workers.api.request import Finish, Output
from workers.api.scores import PromptScores

LENGTH = 8000


def test_every_row_is_listed_within_the_charge(tmp_path):
    model = load_model(ApiSettings(str(write_tiny_llama(tmp_path))))
    sent = {"prompt": [70] * LENGTH, "echo": True, "logprobs": 0, "prompt_logprobs": 0, "max_tokens": 0}
    body = CompletionsBody.model_validate(sent)
    completion = prepare_completion("id", body.to_params(model.vocab_size), model, LENGTH + 1, "", "")
    logprobs = array("f", (-row / 7 for row in range(1, LENGTH)))
    scores = PromptScores(logprobs, array("i", range(1, LENGTH)))
    completion.choices[0].take(5, Output("id", 5, Finish.LENGTH, prompt_scores=scores))
    reply = CompletionsReply(completion, body)
    tracemalloc.start()
    try:
        whole = orjson.dumps(reply.whole())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < reply.echo_bytes
    (choice,) = orjson.loads(whole)["choices"]
    assert choice["logprobs"]["token_logprobs"] == [None, *logprobs]
    assert [row["70"]["rank"] for row in choice["prompt_logprobs"][1:]] == [*range(1, LENGTH)]
