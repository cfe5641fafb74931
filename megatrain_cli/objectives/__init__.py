"""What a run learns. Each objective is a module here, and a line in `recipe/objective_specs.py`."""
