"""The device, its streams and their CPU twins, and the memory that tensors live in."""
