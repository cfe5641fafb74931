"""`megatrain generate`."""
