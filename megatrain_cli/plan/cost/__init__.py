"""The memory and the time that a placement takes."""
