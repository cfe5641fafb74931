"""Plans for generating, alone or within a training step."""
