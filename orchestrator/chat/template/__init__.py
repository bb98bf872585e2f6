"""Models that ship a Jinja chat template."""
