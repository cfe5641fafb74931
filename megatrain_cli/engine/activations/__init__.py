"""What the forward pass saves for the backward pass, on the device or in RAM."""
