"""Finds a model's files, on disk or on the hub, and reads its config."""
