"""Grammars for JSON Schemas, whatever format frames them."""
