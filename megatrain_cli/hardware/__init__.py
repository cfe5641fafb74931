"""The device, its streams and their CPU twins, and host memory."""
