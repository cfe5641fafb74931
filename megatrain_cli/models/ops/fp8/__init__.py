"""The layers' matmuls in FP8."""
