"""Runs a layer whose stacked experts travel in groups."""
