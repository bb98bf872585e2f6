"""DSML, the markup in which DeepSeek's models call tools: how it is spelled, read and enforced."""
