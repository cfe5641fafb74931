"""From `data.path` to a list of files."""
