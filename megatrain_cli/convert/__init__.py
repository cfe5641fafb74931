"""Turns a model in one form on disk into another."""
