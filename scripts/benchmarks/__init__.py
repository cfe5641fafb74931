"""Measurements of speed and memory. Most need a GPU."""
