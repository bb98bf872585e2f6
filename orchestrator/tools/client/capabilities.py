"""What a server accepts and how it counts tokens, found by asking it."""

import random
import secrets
from dataclasses import dataclass, field

from orchestrator.tools.client.answer import Answer, Json
from orchestrator.tools.client.streaming import CHAT, Client

# With a space before it, each is one token in the usual vocabularies.
WORDS = """
time year people way day man thing woman life child world school state family student group country
hand part place case week company system program question work night point home water room mother area
story fact month right study book eye job word business issue side kind head house service friend
hour game line end member law car city name team minute idea body back face level office health person art
""".split()  # noqa: SIM905
_FEW = 8


def prose(chance: random.Random, words: int) -> str:
    """The first word is fixed, as in `measure_words`: with no space before them, some take two tokens."""
    return " ".join([WORDS[0], *chance.choices(WORDS, k=words - 1)])


def said(route: str, text: str) -> Json:
    return {"messages": [{"role": "user", "content": text}]} if route == CHAT else {"prompt": text}


@dataclass
class Capabilities:
    client: Client
    route: str
    limit_key: str = "max_tokens"
    fields: Json = field(default_factory=dict)
    """The optional fields that the server has accepted."""
    overhead: float = 0.0
    tokens_per_word: float = 1.0

    def body(self, max_tokens: int) -> Json:
        return {**self.fields, self.limit_key: max_tokens}

    def words(self, tokens: float) -> int:
        return max(1, round(tokens / self.tokens_per_word))

    async def greet(self) -> Answer:
        """Send the plainest request. If it has no error, the server can be used."""
        answer = await self._try({})
        if answer.error and "max_completion_tokens" in answer.error:
            self.limit_key = "max_completion_tokens"
            answer = await self._try({})
        return answer

    async def accepts(self, fields: Json) -> bool:
        return not (await self._try(fields)).error

    async def adopt(self, fields: Json) -> bool:
        """From now on, send these fields if the server accepts them."""
        if accepted := await self.accepts(fields):
            self.fields |= fields
        return accepted

    async def measure_words(self) -> None:
        """Learn what a word and the prompt around it cost in tokens, if the server reports usage."""
        texts = [" ".join(WORDS[:count]) for count in (_FEW, len(WORDS))]
        short, long = [(await self._try(said(self.route, text))).prompt_tokens for text in texts]
        if short and long and long > short:
            self.tokens_per_word = (long - short) / (len(WORDS) - _FEW)
            self.overhead = short - _FEW * self.tokens_per_word

    async def _try(self, fields: Json) -> Answer:
        # A weak model's answer may itself cause an error, so only a refusal is believed at once.
        for _ in range(2):
            hello = said(self.route, f"Hello, {secrets.token_hex(2)}.")
            answer = await self.client.ask(self.route, hello | self.body(2) | fields)
            if not answer.error or answer.status not in (200, 500):
                break
        return answer
