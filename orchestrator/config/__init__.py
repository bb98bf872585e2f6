"""Every setting, and the errors that all layers raise."""
