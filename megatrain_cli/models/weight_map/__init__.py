"""Maps the tensors in a model's files to the parameters of its module."""
