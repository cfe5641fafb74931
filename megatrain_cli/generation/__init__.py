"""Generation, with the layers streaming through the engine's slots."""
