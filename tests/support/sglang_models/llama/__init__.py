"""As SGLANG_EXTERNAL_MODEL_PACKAGE, this spares SGLang the import of all its other models."""
