"""AdamW on the host."""
