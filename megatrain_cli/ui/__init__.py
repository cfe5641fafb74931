"""The terminal. It sees only events and plans."""
