"""DeepSeek V4: a sliding window, compressed and indexed attention, and hyper-connections."""

from workers.engines.torch.models.deepseek.v4.model import DeepseekV4

__all__ = ["DeepseekV4"]
