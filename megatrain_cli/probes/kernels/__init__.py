"""The check of a run's fast kernels against their plain twins, on the GPU that it will use."""
