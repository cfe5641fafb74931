"""Which modules a model calls as its layers, in what order, and what it does between them."""
