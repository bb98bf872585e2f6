"""SGLang as an engine. The worker's side imports nothing of it: `ranks/` runs in its scheduler processes."""
