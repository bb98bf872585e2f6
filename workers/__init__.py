"""Engines, and the gRPC worker around them. Knows neither HTTP nor chat formats."""
