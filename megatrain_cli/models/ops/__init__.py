"""The operations that we run in place of the model's own."""
