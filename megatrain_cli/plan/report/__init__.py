"""Explains a plan, and advises on one that does not fit."""
