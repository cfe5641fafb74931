"""The optimizer: when and where each unit is updated. The arithmetic is in rules/."""
