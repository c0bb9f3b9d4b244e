"""The formulas of RL training, free of any back end."""
