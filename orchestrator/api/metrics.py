"""The HTTP side's metrics, in the default registry. No label takes its value from a request."""

from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)

REQUESTS = Counter(
    "baton_requests_total",
    "Requests that have ended. A stream that fails counts under its error's status, and a hang-up as 499.",
    ["api", "status"],
)
DENIED = Counter("baton_denied_requests_total", "Calls refused for their key or their origin.", ["reason"])
IN_FLIGHT = Gauge("baton_requests_in_flight", "Requests that have arrived and not ended.")
REQUEST_SECONDS = Histogram(
    "baton_request_seconds", "From a request's arrival to its end.", ["api"], buckets=(*_SECONDS, 600, 1800)
)
FIRST_TOKEN = Histogram(
    "baton_time_to_first_token_seconds",
    "From a request's arrival to each choice's first token.",
    buckets=_SECONDS,
)
BETWEEN_TOKENS = Histogram(
    "baton_time_between_tokens_seconds", "From one token of a choice to the next.", buckets=_SECONDS
)
PROMPT_TOKENS = Counter("baton_input_tokens_total", "Prompt tokens, for each choice that got a token.")
CACHED_TOKENS = Counter("baton_cached_prompt_tokens_total", "Prompt tokens that no worker computed anew.")
OUTPUT_TOKENS = Counter("baton_output_tokens_total", "Generated tokens.")
OVERRULED_TOKENS = Counter(
    "baton_grammar_overruled_tokens_total", "Tokens at which the grammar forbade the model's first choice."
)
PARSED_TURNS = Counter("baton_parsed_turns_total", "Chat answers, by how they ended.", ["outcome"])
MALFORMED_TURNS = Counter("baton_malformed_turns_total", "Answers that had no safe reading.", ["kind"])
STRIPPED_REASONING = Counter(
    "baton_stripped_reasoning_turns_total", "Tool turns that arrived in a history without their reasoning."
)
