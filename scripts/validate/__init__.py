"""Checks against real models and other programs, too long for the test suite."""
