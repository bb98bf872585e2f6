"""Token ids to text, at a constant cost per token, without ever splitting a character."""

import codecs
import re
from collections.abc import Collection, Sequence
from itertools import accumulate

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Byte-level BPE spells a printable byte as itself, and the others, in order, from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class Vocabulary:
    """The bytes of each token, worked out on first use."""

    def __init__(self, tokenizer: Tokenizer, *, kept: Collection[str] = ()) -> None:
        """`kept` are the markers that a parser reads. They keep their text, even if flagged as special."""
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder()
        self.special = frozenset(
            token for token, entry in added.items() if entry.special and entry.content not in kept
        )
        """The tokens with no text."""
        self._bytes: dict[int, bytes] = {token: entry.content.encode() for token, entry in added.items()}

    def bytes_of(self, token: int) -> bytes:
        found = self._bytes.get(token)
        if found is None:
            found = self._bytes[token] = self._look_up(token)
        return found

    def decode(self, tokens: list[int]) -> str:
        """What a `Detokenizer` makes of the tokens."""
        kept = (self.bytes_of(token) for token in tokens if token not in self.special)
        return b"".join(kept).decode(errors="replace")

    def text_of(self, tokens: Sequence[int], *, special: bool = True) -> str:
        """The tokenizer's own reading of a whole text."""
        # Unlike `decode`, this releases the GIL.
        text: str = self._tokenizer.decode_batch([list(tokens)], skip_special_tokens=not special)[0]
        return text

    def spell_out(self, tokens: Sequence[int]) -> tuple[str, list[int]]:
        """The tokens' text, with special ones, and the character in which each token starts."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        pieces = [decoder.decode(self.bytes_of(token)) for token in tokens]
        starts = list(accumulate(map(len, pieces), initial=0))[:-1]
        return "".join(pieces) + decoder.decode(b"", final=True), starts

    def _look_up(self, token: int) -> bytes:
        spelling = self._tokenizer.id_to_token(token)
        if spelling is None:  # Embedding tables are often padded past the tokenizer's last id.
            return b""
        alone: str = self._tokenizer.decode([token])
        if "\ufffd" in alone and "\ufffd" not in spelling:
            byte = _BYTE_TOKEN.fullmatch(spelling)
            return bytes.fromhex(byte[1]) if byte else bytes(_BYTE_OF[char] for char in spelling)
        # SentencePiece drops the leading space of a text's first token, so read the token in second place.
        twice: str = self._tokenizer.decode([token, token])
        return twice[len(alone) :].encode()


class Detokenizer:
    """One answer's text. Special tokens have none, and bytes that are not UTF-8 become U+FFFD.

    `DecodeStream` will not do: it decodes a run of special tokens or bad bytes anew at each step.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._partial = b""

    def feed(self, token: int) -> str:
        if token in self._vocabulary.special:
            return ""
        data = self._partial + self._vocabulary.bytes_of(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        """The answer has ended, perhaps inside a character."""
        partial, self._partial = self._partial, b""
        return partial.decode(errors="replace")
