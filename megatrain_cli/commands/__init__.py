"""What `convert`, `generate` and `profile` do, once `cli` has read their arguments."""
