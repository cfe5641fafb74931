"""Weights in files: checkpoints, stores and Hugging Face folders."""
