"""Sizes and budgets in, a plan out."""
