"""The types that the planner and the engine share. None needs torch."""
