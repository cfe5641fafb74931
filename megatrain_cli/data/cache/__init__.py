"""Keeps tokenized data between starts."""
