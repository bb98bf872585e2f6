"""vLLM as an engine, with Baton's handoff as its KV connector."""
