"""Turns a prompt's pieces into token ids, so that only the format's own text can make a marker."""

import re
import secrets
import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from tokenizers import AddedToken, Tokenizer

from orchestrator.config.errors import InvalidRequest
from orchestrator.text.cache import TenantCache
from orchestrator.text.prompt import Prompt

CACHE_BYTES = 128 << 20
_BATCH_CHARACTERS = 1 << 17
"""Ids become Python objects under the GIL, so they are fetched in batches of about this much text."""
_BYTES_PER_TOKEN = 5
"""More than in most text: a prompt that fits the context seldom has this many bytes for each place."""
_CUT_TOKENS = 16
"""An ample allowance for the tokens that cutting a text in two adds."""
_SURROGATE = re.compile("[\ud800-\udfff]")


class Markup(str):
    """A format's own text, in which a marker stands for its token. Any other `str` is a user's text."""

    __slots__ = ()


def well_formed(text: str) -> str:
    """`text` with U+FFFD for each lone surrogate, which JSON can spell and UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text


class PromptTokenizer:
    """Safe to share between threads.

    A tokenizer cuts its input at the markers and encodes each run of text between them by itself. So does
    this, but it looks for markers in `Markup` only, and remembers each tenant's runs.
    """

    def __init__(
        self, tokenizer: Tokenizer, *, max_length: int = sys.maxsize, cache_bytes: int = CACHE_BYTES
    ) -> None:
        """`max_length` is the model's context. It only bounds the work spent on a text far beyond it."""
        self._max_length = max_length
        added = tokenizer.get_added_tokens_decoder()
        # Some vocabularies add runs of spaces as tokens. Those are text, not markers.
        spaces = {i: token for i, token in added.items() if token.content.isspace()}
        self._added = {i: token for i, token in added.items() if i not in spaces}
        self.marker_ids: dict[str, int] = {token.content: i for i, token in self._added.items()}
        self.markers = re.compile(_any_of(sorted(self.marker_ids)) if self.marker_ids else "(?!)")
        self._plain = _PlainTokenizer(tokenizer, spaces)
        self._cache: TenantCache[str, Sequence[int]] = TenantCache(cache_bytes)
        """The key is a run's own text, so a hit is never wrong."""

    def prompt(self, pieces: Iterable[str], tenant: str, *, in_reasoning: bool = False) -> Prompt:
        pieces = list(pieces)
        (first, *runs), markers = self._cut(pieces)
        known = {run: ids for run in dict.fromkeys(runs) if (ids := self._cache.get(tenant, run)) is not None}
        missing = [run for run in dict.fromkeys(runs) if run not in known]
        self._refuse_excess([first, *missing])
        for batch in _batches(missing):
            for run, ids in zip(batch, self._plain.encode(["", *batch])[1:], strict=True):
                self._cache.put(tenant, run, ids, sys.getsizeof(run) + sys.getsizeof(ids))
                known[run] = ids
        # Some tokenizers treat the start of their input specially, so the first run shares no cache entry.
        tokens = array("I", self._plain.encode([first])[0] if first else ())
        # Runs that are repeated or cached have not been counted. Text that was spared the count stays under
        # this limit, since a token is at least a byte.
        count = len(tokens) + len(markers) + sum(map(len, map(known.__getitem__, runs)))
        if count > _BYTES_PER_TOKEN * self._max_length:
            raise self._too_long(str(count))
        for marker, run in zip(markers, runs, strict=True):
            tokens.append(marker)
            tokens.extend(known[run])
        return Prompt(well_formed("".join(pieces)), tokens, in_reasoning)

    def _refuse_excess(self, runs: Sequence[str]) -> None:
        """Tokenizing takes over 100 times a text's UTF-8, so a huge one is first counted slice by slice."""
        size = sum(len(run if run.isascii() else run.encode(errors="surrogatepass")) for run in runs)
        if size <= _BYTES_PER_TOKEN * self._max_length:
            return
        text, count = "".join(runs), 0
        step = _BATCH_CHARACTERS * len(text) // size
        for start in range(0, len(text), step):
            count += len(self._plain.encode([text[start : start + step]])[0]) - _CUT_TOKENS
            if count > self._max_length:
                raise self._too_long(f"over {count}")

    def _too_long(self, count: str) -> InvalidRequest:
        return InvalidRequest(
            f"The prompt is too long: {count} tokens. This model's maximum context length is "
            f"{self._max_length} tokens. Shorten the prompt.",
            param="messages",
            code="context_length_exceeded",
        )

    def _cut(self, pieces: Sequence[str]) -> tuple[list[str], list[int]]:
        """The runs of text, and the marker between each two."""
        runs: list[str] = []
        markers: list[int] = []
        parts: list[str] = []
        for piece in pieces:
            start = 0
            for match in self.markers.finditer(piece) if isinstance(piece, Markup) else ():
                runs.append("".join([*parts, piece[start : match.start()]]))
                markers.append(self.marker_ids[match[0]])
                parts, start = [], match.end()
            parts.append(piece[start:])
        runs.append("".join(parts))
        for i, marker in enumerate(markers):
            if self._added[marker].lstrip:
                runs[i] = runs[i].rstrip()
            if self._added[marker].rstrip:
                runs[i + 1] = runs[i + 1].lstrip()
        return runs, markers


class _PlainTokenizer:
    """A tokenizer's vocabulary without its markers."""

    def __init__(self, tokenizer: Tokenizer, kept: dict[int, AddedToken]) -> None:
        self._tokenizer = Tokenizer(tokenizer.model)
        self._tokenizer.normalizer = tokenizer.normalizer
        self._tokenizer.pre_tokenizer = tokenizer.pre_tokenizer
        self._tokenizer.add_tokens(list(kept.values()))
        self._original = {self._tokenizer.token_to_id(token.content): i for i, token in kept.items()}
        self._break, self._break_id = self._add_break()

    def _add_break(self) -> tuple[str, int]:
        """A token to stand between runs. No caller can spell it, since it never leaves this object."""
        while True:
            text = f"<{secrets.token_hex(12)}>"
            self._tokenizer.add_tokens([AddedToken(text, normalized=False)])
            token = self._tokenizer.encode(text).ids[0]
            # The library numbers from the vocabulary's size, which is a used id if the vocabulary has holes.
            if self._tokenizer.model.id_to_token(token) is None:
                return text, token

    def encode(self, runs: Sequence[str]) -> list[Sequence[int]]:
        # `encode` holds the GIL. A batch releases it, and a batch of one stays on this thread, where a
        # larger one would queue in the library's pool behind other requests' long texts.
        text = well_formed(self._break.join(runs) + self._break)
        ids = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        encoded: list[Sequence[int]] = []
        start = 0
        for _ in runs:
            end = ids.index(self._break_id, start)
            run = ids[start:end]
            encoded.append(array("I", map(self._original.get, run, run) if self._original else run))
            start = end + 1
        return encoded


def _batches(runs: Iterable[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    characters = 0
    for run in runs:
        batch.append(run)
        characters += len(run)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


def _any_of(words: Sequence[str]) -> str:
    """A pattern for the longest of some sorted words. It is a trie: a list would try each at every `<`."""
    branches = [
        re.escape(first) + _any_of([word[1:] for word in group])
        for first, group in groupby(filter(None, words), key=lambda word: word[0])
    ]
    if not words[0]:
        branches.append("")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
