"""DeepSeek V3.2 and V4."""
