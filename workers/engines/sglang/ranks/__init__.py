"""What runs in SGLang's scheduler processes, one for each tensor-parallel rank."""
