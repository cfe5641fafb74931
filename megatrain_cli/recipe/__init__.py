"""What the user asked for: the schema of a recipe, and reading one."""
