"""Token log-probabilities in, a loss out."""
