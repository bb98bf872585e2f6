"""Runs vLLM's V2 model runner on a CPU, in Triton's interpreter. Triton and vLLM find it on the path."""
