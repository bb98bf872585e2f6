"""The ways in which a page's bytes cross between workers."""
