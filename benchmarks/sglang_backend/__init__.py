"""Baton beside SGLang's own NIXL back end. Run these in the environment of `make install-sglang`."""
