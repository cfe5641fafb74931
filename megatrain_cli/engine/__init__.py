"""Streams a model through the device: one forward walk and one backward walk."""
