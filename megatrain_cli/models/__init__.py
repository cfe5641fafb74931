"""A transformers model, cut into units that run one at a time."""
