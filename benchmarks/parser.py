"""CPU time for each token in Baton's parser and in deepseek-recipe's, on the same real tokens.

Both are given text, a token at a time. Python can read deepseek-recipe's chunks only through `to_json`, so
it is timed with that call and without. Baton is timed fresh, and warm: after other text of the same kind.
"""

import gc
import json
import time
from collections.abc import Callable
from functools import partial

import deepseek_recipe as recipe
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from benchmarks.samples import CODE, FUNCTION, PROSE, TOKENIZER_FILE, answer
from orchestrator.chat.conversation import Tool, ToolChoice
from orchestrator.chat.events import CallEnd
from orchestrator.chat.tool_formats.dsml.chunk_cache import CHUNK_CACHE
from orchestrator.chat.tool_formats.dsml.parser import DsmlParser

KB = 1000
HTML = "".join(
    f'<li class="row">\n  <a href="#{n}">{PROSE[n : n + 60]}</a>\n</li>\n' for n in range(0, 200_000, 60)
)


def baton(tokens: list[str]) -> None:
    parser = DsmlParser([Tool(FUNCTION)], ToolChoice(), in_reasoning=True)
    last = None
    for token in tokens:
        last = parser.feed(token) or last
    assert last and last[-1] == CallEnd()


def deepseek_recipe(tokens: list[str], *, read: bool) -> None:
    options = recipe.ParsingOptions(thinking_initial_stage=recipe.ThinkingInitialStage.ReasoningStart)
    body = {"model": "DeepSeek-V4-Pro", "messages": [{"role": "user", "content": "Go"}], "stream": True}
    request = recipe.ChatCompletionRequest(body).convert(recipe.ConversionOptions())
    processor = recipe.StreamProcessor(
        recipe.ChatCompletionRequest.chunk_generator(request, "id", "m"), options
    )
    processor.push(recipe.InferenceChunk.ready())
    chunk, last = recipe.InferenceChunk.text, None
    for token in tokens:
        if chunks := processor.push(chunk(token, 1)):
            last = chunks
            if read:
                for each in chunks:
                    each.to_json()
    processor.push(recipe.InferenceChunk.finish(recipe.InferenceFinishReason.Stop))
    assert last and "tool_calls" in last[-1].to_json()


def microseconds(read: Callable[[list[str]], None], tokens: list[str]) -> float:
    start = time.process_time()
    read(tokens)
    return (time.process_time() - start) / len(tokens) * 1e6


def main() -> None:
    tokenizer = Tokenizer.from_file(TOKENIZER_FILE)

    def tokenized(text: str) -> list[str]:
        stream = DecodeStream(skip_special_tokens=False)
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        return [stream.step(tokenizer, token) or "" for token in ids]

    argument = partial(answer, "")
    kinds: dict[str, tuple[Callable[[str], str], str, int]] = {
        "reasoning": (lambda text: answer(text, ""), PROSE, 1),
        "prose argument": (argument, PROSE, 1),
        "code argument": (argument, CODE, 1),
        "code argument, 640 KB": (argument, CODE, 10),
        "HTML argument": (argument, HTML, 1),
        "code in JSON": (lambda text: answer("", json.dumps([text]), string=False), CODE, 1),
    }
    gc.freeze()
    columns = ["warm", "fresh", "recipe", "no to_json", "warm/recipe", "fresh/recipe", "warm/no json"]
    print(f"{'µs a token, in 64 KB':22}" + "".join(f"{column:>13}" for column in columns))
    for name, (write, text, scale) in kinds.items():
        size = 64 * KB * scale
        tokens, other = tokenized(write(text[:size])), tokenized(write(text[size:][-600 * KB :]))
        rounds = []
        for _ in range(5):
            CHUNK_CACHE.clear()
            fresh = microseconds(baton, tokens)
            CHUNK_CACHE.clear()
            baton(other)
            theirs = [microseconds(partial(deepseek_recipe, read=read), tokens) for read in (True, False)]
            rounds.append([microseconds(baton, tokens), fresh, *theirs])
        warm, fresh, read, unread = map(min, zip(*rounds, strict=True))
        figures = [warm, fresh, read, unread, warm / read, fresh / read, warm / unread]
        print(f"{name:22}" + "".join(f"{figure:13.2f}" for figure in figures))


if __name__ == "__main__":
    main()
