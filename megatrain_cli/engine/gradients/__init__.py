"""A unit's gradient on its way from the backward pass to the optimizer."""
