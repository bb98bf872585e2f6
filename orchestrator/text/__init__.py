"""A prompt's pieces, tokenizing, detokenizing and stop strings. Knows no model's markers."""
