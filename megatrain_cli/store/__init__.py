"""The model's state in host memory, and its files."""
