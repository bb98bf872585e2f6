"""DeepSeek V4: a sliding window, compressed and indexed attention, and hyper-connections."""

from workers.torch_engine.models.deepseek_v4.model import DeepseekV4

__all__ = ["DeepseekV4"]
