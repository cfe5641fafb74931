"""Rows in files become examples, steps and micro-batches."""
