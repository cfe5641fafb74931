"""Runs the encoders over all rows, in several processes."""
