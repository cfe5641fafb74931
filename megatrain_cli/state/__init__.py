"""The weights and the optimizer's state during a run: in RAM, on the device or on disk."""
