"""Convolutions, linear attention and state spaces, which start anew at every document."""
