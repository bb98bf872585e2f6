"""The APIs. A new one is a body in `requests/`, a reply in `replies/`, and an entry here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from orchestrator.api.completion.completion import Completion
from orchestrator.api.errors import ErrorShape, anthropic_error, openai_error
from orchestrator.api.replies.base import Reply
from orchestrator.api.replies.chat import ChatReply
from orchestrator.api.replies.completions import CompletionsReply
from orchestrator.api.replies.messages import MessagesReply
from orchestrator.api.replies.responses import ResponsesReply
from orchestrator.api.replies.tokenize import count_tokens, detokenize, tokenize
from orchestrator.api.requests.base import Body, ConversationBody, SamplingBody
from orchestrator.api.requests.chat import ChatBody, ChatConversation
from orchestrator.api.requests.completions import CompletionsBody
from orchestrator.api.requests.messages import MessagesBody, MessagesConversation
from orchestrator.api.requests.responses import ResponsesBody, ResponsesConversation
from orchestrator.api.requests.tokenize import DetokenizeBody, TokenizeBody
from orchestrator.chat.model import ServedModel

B = TypeVar("B", bound=Body)
S = TypeVar("S", bound=SamplingBody)

# DeepSeek's base URLs have no /v1, or have /beta or /anthropic.
OPENAI_BASES = ("/v1", "", "/beta")
ANTHROPIC_BASES = ("/v1", "/anthropic/v1")


@dataclass(frozen=True, kw_only=True)
class Api(Generic[B]):
    name: str
    """The `api` label in metrics."""
    summary: str
    paths: Sequence[str]
    body: TypeAdapter[B]
    conversation: type[ConversationBody] | None = None
    """The part of the body that `baton render` reads."""
    id_prefix: str = "req_"
    error_shape: ErrorShape = openai_error


@dataclass(frozen=True, kw_only=True)
class CompletionApi(Api[S]):
    """Workers generate its answer."""

    reply: Callable[[Completion, S], Reply]


@dataclass(frozen=True, kw_only=True)
class TokenizerApi(Api[B]):
    """The router answers it alone."""

    reply: Callable[[B, ServedModel, str], dict[str, Any]]


COMPLETIONS = CompletionApi(
    name="completions",
    summary="OpenAI's Completions",
    paths=[f"{base}/completions" for base in OPENAI_BASES],
    body=TypeAdapter(CompletionsBody),
    reply=CompletionsReply,
    id_prefix="cmpl-",
)
APIS: Sequence[CompletionApi[Any] | TokenizerApi[Any]] = (
    COMPLETIONS,
    CompletionApi(
        name="chat",
        summary="OpenAI's Chat Completions",
        paths=[f"{base}/chat/completions" for base in OPENAI_BASES],
        body=TypeAdapter(ChatBody),
        conversation=ChatConversation,
        reply=ChatReply,
        id_prefix="chatcmpl-",
    ),
    CompletionApi(
        name="responses",
        summary="OpenAI's Responses, without stored state",
        paths=[f"{base}/responses" for base in OPENAI_BASES],
        body=TypeAdapter(ResponsesBody),
        conversation=ResponsesConversation,
        reply=ResponsesReply,
        id_prefix="resp_",
    ),
    CompletionApi(
        name="messages",
        summary="Anthropic's Messages",
        paths=[f"{base}/messages" for base in ANTHROPIC_BASES],
        body=TypeAdapter(MessagesBody),
        conversation=MessagesConversation,
        reply=MessagesReply,
        id_prefix="msg_",
        error_shape=anthropic_error,
    ),
    TokenizerApi(
        name="count_tokens",
        summary="Count the prompt tokens of a request to Messages",
        paths=[f"{base}/messages/count_tokens" for base in ANTHROPIC_BASES],
        body=TypeAdapter(MessagesConversation),
        conversation=MessagesConversation,
        reply=count_tokens,
        error_shape=anthropic_error,
    ),
    TokenizerApi(
        name="tokenize",
        summary="Show the prompt and the tokens that the workers would get",
        paths=["/tokenize"],
        body=TypeAdapter(TokenizeBody),
        conversation=ChatConversation,
        reply=tokenize,
    ),
    TokenizerApi(
        name="detokenize",
        summary="Show the text of some tokens",
        paths=["/detokenize"],
        body=TypeAdapter(DetokenizeBody),
        reply=detokenize,
    ),
)
