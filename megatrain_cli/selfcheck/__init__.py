"""Before a run: the engine against plain transformers, on a shrunken copy of the user's model."""
