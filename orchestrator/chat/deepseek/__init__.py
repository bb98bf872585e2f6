"""DeepSeek's prompt formats. These checkpoints ship no chat template."""
